"""Finds the lines of source at which two sides part, by matching their values and not their names."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import FLOAT32, FLOAT64, Array, epsilon, norm, widened
from parity._core.inputs import rng_for
from parity._core.program import Step, UntraceableError
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.side import Side, differentiable
from parity._core.tolerance import distance
from parity._core.values import numbers
from parity._origin.values import Trace
from parity._origin.walk import Walk
from parity._report import Origin, Report

# A value is found if the other side has it within a share of the gap in the results, and these.
_SHARE_OF_THE_GAP, _FINEST, _COARSEST = 1e-3, 1e-13, 1e-9
_ROUNDED = 8 * epsilon(FLOAT32)  # in place of those, after a float32 table or kernel
_MOST_BY_CHANCE = 30  # numbers of the other side within the tolerance of any one

Watched = tuple[Side, Callable[[], Any]]


class Placement(NamedTuple):
    """The left side's first operation that differs, and all that the right side worked out."""

    step: Step | None
    right: Trace


def place(
    report: Report,
    pair: tuple[Run, Run],
    failures: Collection[Quantity],
    *,
    is_weight: Callable[[KeyPath], bool] = lambda _: False,
    watched: Watched | None = None,
) -> Placement | None:
    """Set `report.origin`, or say in a note why there is none.

    Args:
        is_weight: Tells the inputs that a side may rework in any way before it uses them.
        watched: A stand-in for the left side, and a function that says which module it is running.
    """
    if not failures or any(run.side.framework == "numpy" for run in pair):
        return None
    try:
        report.origin, placement = _place(pair, failures, is_weight, watched)
    except (UntraceableError, SideError) as error:
        report.notes.append(f"No line of source is named, since {error}.")
        return None
    return placement


def _place(
    pair: tuple[Run, Run],
    failures: Collection[Quantity],
    is_weight: Callable[[KeyPath], bool],
    watched: Watched | None,
) -> tuple[Origin, Placement]:
    outputs = [quantity for quantity in failures if quantity.kind == "output"]
    # Any one gradient that differs leads back to the fault.
    wanted = outputs or list(failures)[-1:]
    variables = [path for kind, path in wanted if kind == "gradient"]
    seeds = _cotangents(pair[0]) if variables else {}
    sides: list[Watched] = [watched or (pair[0].side, lambda: None), (pair[1].side, lambda: None)]
    traces = [
        _trace(run, *side, variables, seeds, is_weight)
        for run, side in zip(pair, sides, strict=True)
    ]
    traces[0].search(traces[1])
    traces[1].search(traces[0])
    ends = [
        [(t.program.gradients if variables else t.program.outputs)[path] for _, path in wanted]
        for t in traces
    ]
    walks = _walks(pair, traces, ends)
    cuts: list[list[Step]] = [[], []]
    if variables:
        found = [_cuts(run, *side) for run, side in zip(pair, sides, strict=True)]
        cuts = [_own_cuts(found[i], found[1 - i], walks[i].first) for i in (0, 1)]
    left, right = (w.site(run.name, c) for w, run, c in zip(walks, pair, cuts, strict=True))
    if not (left.lines or right.lines):
        raise UntraceableError("neither side has a line of Python at which they part")
    origin = Origin(direction="backward" if variables else "forward", left=left, right=right)
    return origin, Placement(walks[0].first, traces[1])


def _walks(pair: tuple[Run, Run], traces: list[Trace], ends: list[list[int]]) -> list[Walk]:
    def within(tolerance: float) -> list[Walk]:
        return [Walk(trace, nodes, tolerance) for trace, nodes in zip(traces, ends, strict=True)]

    gap = max(
        _relative_gap(traces[0].results[ours], traces[1].results[theirs])
        for ours, theirs in zip(*ends, strict=True)
    )
    walks = within(min(max(_SHARE_OF_THE_GAP * gap, _FINEST), _COARSEST))
    coarsest = max(epsilon(run.precision) for run in pair)
    if coarsest > epsilon(FLOAT32):
        raise UntraceableError("a side computes in 16 bits, where values match by chance")
    is_rounded = coarsest > epsilon(FLOAT64) or any(run.inspection.constants for run in pair)
    if is_rounded and any(walk.lost and walk.distance < _ROUNDED for walk in walks):
        if _ROUNDED * max(trace.count for trace in traces) > _MOST_BY_CHANCE:
            raise UntraceableError("so many float32 values match by chance; use a smaller input")
        walks = within(_ROUNDED)
        if not any(walk.lost for walk in walks):
            raise UntraceableError("the gap is as small as the float32 roundings before it")
    is_told = all(t.distance(n) is not None for t, e in zip(traces, ends, strict=True) for n in e)
    if not (is_told or any(walk.lost for walk in walks)):
        raise UntraceableError(
            "the values are whole numbers, which match by chance; use random inputs"
        )
    return walks


def _trace(
    run: Run,
    side: Side,
    scope: Callable[[], Any],
    variables: list[KeyPath],
    seeds: Mapping[KeyPath, Array],
    is_weight: Callable[[KeyPath], bool],
) -> Trace:
    inputs = run.inputs.varying(variables)
    try:
        program = side.program(inputs, run.mode(inputs), seeds, scope)
        arguments = [node for path, node in program.inputs.items() if not is_weight(path)]
        roots = list(program.cotangents.values()) or arguments
        trace = Trace(program, program.feed(inputs.array, seeds), roots)
        trace.sample()
    except Exception as error:  # it ran untraced, so the verdict stands
        reason = (
            str(error) if isinstance(error, UntraceableError) else SideError(side, error).summary
        )
        raise UntraceableError(f"{run.name} cannot be traced: {reason.rstrip('.')}") from error
    real = run.evaluate(inputs, cotangents=lambda _: [dict(seeds)]) if seeds else run.results
    replayed = {Quantity("output", path): node for path, node in program.outputs.items()}
    replayed |= {Quantity("gradient", path): node for path, node in program.gradients.items()}
    for quantity in replayed.keys() & real.keys():
        value = np.asarray(trace.results[replayed[quantity]])
        if (
            _relative_gap(value, real[quantity].reshape(value.shape))
            > epsilon(run.precision) ** 0.5
        ):
            raise UntraceableError(
                f"{run.name} gives other results when its operations are run one by one, as after "
                "a kernel of its own or on strided inputs"
            )
    return trace


def _cotangents(run: Run) -> dict[KeyPath, Array]:
    """With all their digits, unlike those of the comparison."""
    return {
        path: np.asarray(rng_for(path, run.seed).normal(size=x.shape), x.dtype)
        for path, x in differentiable(run.outputs, run.side).items()
    }


def _relative_gap(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape:
        return 1.0
    gaps = distance(ours, theirs)
    return 1.0 if np.isinf(gaps).any() else norm(gaps) / (norm(widened(ours) * 1.0) or 1.0)


def _cuts(run: Run, side: Side, scope: Callable[[], Any]) -> list[tuple[Step, float]]:
    """Where the side's own code stops a gradient, the last first, each with its value's norm."""
    program = side.program(run.inputs, run.mode(run.inputs), None, scope)
    steps = {
        step.outputs[0]: step
        for step in program.steps
        if step.kind == "cut" and step.source.stack and not step.source.function
    }
    values = program.run(program.feed(run.inputs.array, {})) if steps else ()
    return [(steps[node], norm(numbers(value))) for node, value in values if node in steps][::-1]


def _own_cuts(
    ours: list[tuple[Step, float]], theirs: list[tuple[Step, float]], near: Step | None
) -> list[Step]:
    """Those of one side alone, nearest first. A cut leaves no operation in the backward pass."""

    def shared_calls(step: Step) -> int:
        pairs = zip(step.source.stack, near.source.stack if near else (), strict=False)
        return next((depth for depth, (a, b) in enumerate(pairs) if a != b), 0)

    own = [step for step, size in ours if not any(math.isclose(size, x) for _, x in theirs)]
    return sorted(own, key=shared_calls, reverse=True)
