"""Finds the first origin: both sides are recorded, and each is walked back from a result that differs."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import FLOAT32, FLOAT64, Array, epsilon, norm
from parity._core.errors import SideError
from parity._core.inputs import rng_for
from parity._core.program import Step, UntraceableError
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run
from parity._core.side import Side, differentiable
from parity._core.tolerance import relative_error
from parity._core.values import ROUNDED_RTOL, real_values
from parity._origin.kernels import walk_of
from parity._origin.values import Trace
from parity._origin.walk import Walk
from parity._report import Origin, Report

# The tolerance for a match is this fraction of the results' relative error, clipped to these bounds.
_ERROR_FRACTION, _MIN_RTOL, _MAX_RTOL = 1e-3, 1e-13, 1e-9
_MAX_CHANCE_MATCHES = 60  # how many of the other side's numbers may match any one number by chance

ScopedSide = tuple[Side, Callable[[], Any]]


class OriginContext(NamedTuple):
    """Each side's walk, and the right side's trace."""

    walks: list[Walk]
    right: Trace

    @property
    def step(self) -> Step | None:
        """The left side's first operation that differs."""
        return self.walks[0].first


def locate_origin(
    report: Report,
    pair: tuple[Run, Run],
    failures: Collection[Quantity],
    *,
    is_weight: Callable[[KeyPath], bool] = lambda _: False,
    scoped_left: ScopedSide | None = None,
) -> OriginContext | None:
    """Set `report.origin`, or add a note that says why there is none.

    Args:
        report: The report to complete.
        pair: The two sides' runs.
        failures: The outputs and gradients that differ.
        is_weight: Returns whether an input is a weight, which a side may transform before using it.
        scoped_left: A replacement for the left side, and a function that returns the module it is in.
    """
    if not failures or any(run.side.framework == "numpy" for run in pair):
        return None
    try:
        report.origin, origin_context = _find_origin(pair, failures, is_weight, scoped_left)
    except (UntraceableError, SideError) as error:
        report.notes.append(f"No line of source is named, since {error}.")
        return None
    return origin_context


def _find_origin(
    pair: tuple[Run, Run],
    failures: Collection[Quantity],
    is_weight: Callable[[KeyPath], bool],
    scoped_left: ScopedSide | None,
) -> tuple[Origin, OriginContext]:
    outputs = [quantity for quantity in failures if quantity.kind == "output"]
    # Any one gradient that differs leads back to the fault.
    wanted = outputs or list(failures)[-1:]
    variables = [path for kind, path in wanted if kind == "gradient"]
    upstream = _cotangents(pair[0]) if variables else {}
    sides: list[ScopedSide] = [
        scoped_left or (pair[0].side, lambda: None),
        (pair[1].side, lambda: None),
    ]
    traces = [
        _trace(run, *side, variables, upstream, is_weight)
        for run, side in zip(pair, sides, strict=True)
    ]
    traces[0].search(traces[1])
    traces[1].search(traces[0])
    ends = [
        [(t.program.gradients if variables else t.program.outputs)[path] for _, path in wanted]
        for t in traces
    ]
    walks = _walks(pair, traces, ends)
    stops: list[list[Step]] = [[], []]
    if variables:
        found = [_gradient_stops(run, *side) for run, side in zip(pair, sides, strict=True)]
        stops = [_one_sided_stops(found[i], found[1 - i], walks[i].first) for i in (0, 1)]
    left, right = (w.site(run.name, c) for w, run, c in zip(walks, pair, stops, strict=True))
    if not (left.lines or right.lines):
        raise UntraceableError("neither side has a line of Python at which they diverge")
    origin = Origin(direction="backward" if variables else "forward", left=left, right=right)
    return origin, OriginContext(walks, traces[1])


def tolerance_for(error: float) -> float:
    return min(max(_ERROR_FRACTION * error, _MIN_RTOL), _MAX_RTOL)


def _walks(pair: tuple[Run, Run], traces: list[Trace], ends: list[list[int]]) -> list[Walk]:
    def within(tolerance: float) -> list[Walk]:
        wanted = [
            {a: traces[1 - at].results[b] for a, b in zip(ends[at], ends[1 - at], strict=True)}
            for at in (0, 1)
        ]
        return [walk_of(*one, tolerance) for one in zip(traces, wanted, strict=True)]

    error = max(
        relative_error(traces[1].results[theirs], traces[0].results[ours])
        for ours, theirs in zip(*ends, strict=True)
    )
    walks = within(tolerance_for(error))
    coarsest = max(epsilon(run.precision) for run in pair)
    if coarsest > epsilon(FLOAT32):
        raise UntraceableError("a side computes in 16 bits, where values match by chance")
    is_rounded = coarsest > epsilon(FLOAT64) or any(run.inspection.constants for run in pair)
    if is_rounded and any(walk.unmatched and walk.distance < ROUNDED_RTOL for walk in walks):
        if ROUNDED_RTOL * max(trace.count for trace in traces) > _MAX_CHANCE_MATCHES:
            raise UntraceableError("so many float32 values match by chance; use a smaller input")
        walks = within(ROUNDED_RTOL)
        if not any(walk.unmatched for walk in walks):
            raise UntraceableError("the error is as small as the float32 roundings before it")
    is_distinctive = all(
        t.distance(n) is not None for t, e in zip(traces, ends, strict=True) for n in e
    )
    if not (is_distinctive or any(walk.unmatched for walk in walks)):
        raise UntraceableError(
            "the values are whole numbers, which match by chance; use random inputs"
        )
    return walks


def _trace(
    run: Run,
    side: Side,
    scope: Callable[[], Any],
    variables: list[KeyPath],
    upstream: Mapping[KeyPath, Array],
    is_weight: Callable[[KeyPath], bool],
) -> Trace:
    inputs = run.inputs.varying(variables)
    try:
        program = side.program(inputs, run.mode(inputs), upstream, scope)
        arguments = [node for path, node in program.inputs.items() if not is_weight(path)]
        roots = list(program.cotangents.values()) or arguments
        trace = Trace(program, program.feed(inputs.array, upstream), roots)
        trace.sample()
    except Exception as error:  # it ran without tracing, so the verdict stands
        reason = (
            str(error) if isinstance(error, UntraceableError) else SideError(side, error).summary
        )
        raise UntraceableError(f"{run.name} cannot be traced: {reason.rstrip('.')}") from error
    untraced = (
        run.evaluate(inputs, cotangents=lambda _: [dict(upstream)]) if upstream else run.results
    )
    replayed = {Quantity("output", path): node for path, node in program.outputs.items()}
    replayed |= {Quantity("gradient", path): node for path, node in program.gradients.items()}
    for quantity in replayed.keys() & untraced.keys():
        value = np.asarray(trace.results[replayed[quantity]])
        value = run.side.masked(value) if quantity.kind == "output" else value
        if (
            relative_error(value, untraced[quantity].reshape(value.shape))
            > epsilon(run.precision) ** 0.5
        ):
            raise UntraceableError(
                f"{run.name} gives other results when its operations are run one by one, as after "
                "a custom kernel or on strided inputs"
            )
    return trace


def _cotangents(run: Run) -> dict[KeyPath, Array]:
    """Return random cotangents that, unlike the comparison's, use the dtype's full precision."""
    return {
        path: run.side.masked(np.asarray(rng_for(path, run.seed).normal(size=x.shape), x.dtype))
        for path, x in differentiable(run.outputs, run.side).items()
    }


def _gradient_stops(run: Run, side: Side, scope: Callable[[], Any]) -> list[tuple[Step, float]]:
    """Return each step where the side's own code stops a gradient, with its value's norm, last first."""
    program = side.program(run.inputs, run.mode(run.inputs), None, scope)
    steps = {
        step.outputs[0]: step
        for step in program.steps
        if step.kind == "cut" and step.source.stack and not step.source.function
    }
    values = program.run(program.feed(run.inputs.array, {})) if steps else ()
    return [(steps[node], norm(real_values(value))) for node, value in values if node in steps][
        ::-1
    ]


def _one_sided_stops(
    ours: list[tuple[Step, float]], theirs: list[tuple[Step, float]], near: Step | None
) -> list[Step]:
    """Return the gradient stops that only our side has, nearest first.

    They leave no operation in the backward pass, so the walk cannot find them.
    """

    def shared_calls(step: Step) -> int:
        pairs = zip(step.source.stack, near.source.stack if near else (), strict=False)
        return next((depth for depth, (a, b) in enumerate(pairs) if a != b), 0)

    one_sided = [step for step, size in ours if not any(math.isclose(size, x) for _, x in theirs)]
    return sorted(one_sided, key=shared_calls, reverse=True)
