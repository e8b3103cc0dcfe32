"""Checks a function's derivative against finite differences, and finds the element at fault."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import numpy as np

from parity._backends import Framework, make_side
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    finite_or_zero,
    is_inexact,
    norm,
    typical,
    widened,
)
from parity._core.differences import Direction, Outcome, Projection
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.tolerance import cancellation
from parity._hints.functions import with_exception_hints
from parity._report import Finding, Measurement, Report, at_element
from twinspec.checks import check_integer

_MOST_INPUTS_NAMED = 4


class _Trial(NamedTuple):
    projection: Projection
    direction: Direction
    outcome: Outcome


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    framework: Framework = "torch",
    order: Literal[1, 2] = 1,
    seed: int = 0,
) -> Report:
    """Check the derivative of `fn` against finite differences in float64.

    All inputs move at once, along two random directions, so a pass costs the same few evaluations
    at any size. A failure is traced to an element by bisection.

    Example:
        >>> x = np.linspace(0.5, 2, 1000)
        >>> check_gradients(lambda x: x * x, x).verdict
        'agree'
        >>> check_gradients(lambda x: x * x.detach(), x).verdict
        'differ'

    Args:
        fn: Takes `args` as the framework's arrays; returns arrays, nested in any way.
        args: As for `compare`.
        framework: "torch" or "jax".
        order: With 2, the derivative of the backward pass is checked as well.
        seed: Chooses the directions and cotangents.
    """
    check_integer("seed", seed)
    side, inputs = make_side(fn, framework), Inputs.of(args, fn)
    if order not in (1, 2):
        raise ValueError(f"order is {order!r}; choose 1 or 2")
    if not any(inputs.arrays[path].size for path in inputs.variables):
        raise ValueError("no argument holds a floating array, so there is no gradient to check")
    report = Report(title=f"{side.name} against finite differences")
    with preserve_rng():
        try:
            run = Run(side, inputs, seed)
            _examine(run, report)
            if order == 2 and report.ok:
                _examine(_backward_run(run), report, "second derivative")
        except SideError as error:
            report.findings.append(error.finding)
    return with_exception_hints(report)


def _examine(run: Run, report: Report, what: str = "derivative") -> None:
    if not _can_be_examined(run, report, what):
        return
    variables = run.inputs.variables
    precision = run.precision(look_inside=False)
    noise = 0.0
    trials = _try_directions(run, precision, noise, variables)
    if not all(trial.outcome.clean for trial in trials):
        inner_precision = run.precision(look_inside=True)
        noise = _cancellation_noise(run) if inner_precision == FLOAT64 else 0.0
        if noise or inner_precision != precision:
            precision = inner_precision
            trials = _try_directions(run, precision, noise, variables)
    if not trials[0].outcome.settled and not trials[1].outcome.failed:
        nearby = run.inputs.off_ties(epsilon(precision) ** 0.2, np.random.default_rng(run.seed))
        run = Run(run.side, nearby, run.seed)
        trials = _try_directions(run, precision, noise, variables)
        report.notes.append(
            f"There is a kink or a jump at these inputs, so the {what} was checked beside them."
        )
    report.judged_at = precision.name
    if precision != FLOAT64:
        report.notes += run.precision_notes(precision)

    _record(trials, report, what)
    for _ in range(_MOST_INPUTS_NAMED):
        failure = next((trial for trial in trials if trial.outcome.failed), None)
        if failure is None:
            break
        path, finding = _locate(failure, what)
        report.findings.append(finding)
        variables = tuple(other for other in variables if other != path)
        trials = _try_directions(run, precision, noise, variables) if variables else []


def _can_be_examined(run: Run, report: Report, what: str) -> bool:
    """If not, the report says why."""
    if finding := run.self_disagreement():
        report.findings.append(finding)
        return False
    floating = [widened(array) for array in run.outputs.values() if is_inexact(array)]
    if not any(np.isfinite(array).any() for array in floating):
        report.conclusive = False
        report.notes.append("No floating output holds a finite number.")
        return False
    undefined = _non_finite_gradients(run, what)
    report.findings += undefined
    return not undefined


def _record(trials: list[_Trial], report: Report, what: str) -> None:
    settled = [trial.outcome for trial in trials if trial.outcome.settled]
    report.measurements += [
        Measurement(
            kind="gradient",
            where=f"{what} along direction {number}",
            error=abs(outcome.residual),
            tolerance=outcome.tolerance,
        )
        for number, outcome in enumerate(settled, 1)
    ]
    if not settled:
        report.conclusive = False
        report.notes.append("Finite differences did not settle at any step.")


def _cancellation_noise(run: Run) -> float:
    """The outputs' rounding error if it is far more than their size suggests; else 0."""
    try:
        narrow = run.evaluate(run.inputs.at(FLOAT32), gradients=False)
    except SideError:
        return 0.0
    pairs = [(run.results.get(quantity, np.empty(0)), array) for quantity, array in narrow.items()]
    pairs = [
        (wide, array) for wide, array in pairs if is_inexact(wide) and wide.shape == array.shape
    ]
    noise = math.hypot(*(norm(cancellation(*pair)) for pair in pairs))
    usual = epsilon(FLOAT64) * math.hypot(*(norm(wide) for wide, _ in pairs))
    return noise if noise > 100 * usual else 0.0


def _try_directions(
    run: Run, precision: Precision, noise: float, variables: Collection[KeyPath]
) -> list[_Trial]:
    rng = np.random.default_rng(run.seed)
    trials = []
    for draw, make in enumerate((_even_direction, _uphill_direction)):
        projection = Projection(run, draw, precision, noise)
        for _ in range(2):  # a failure counts once a second direction of its kind repeats it
            direction = {path: make(projection, path, rng) for path in variables}
            outcome = projection.test(direction)
            if not outcome.failed:
                break
        trials.append(_Trial(projection, direction, outcome))
    return trials


def _even_direction(projection: Projection, path: KeyPath, rng: np.random.Generator) -> Array:
    """Random signs and one scale, so that every element weighs about the same."""
    point = projection.point[path]
    steepness = norm(projection.gradient[path])
    # The distance over which the function changes by its own size, kept between the input's and 1.
    reach = projection.size / steepness if steepness else np.inf
    scale = statistics.median((reach, typical(point), 1.0))
    signs = rng.choice((1, -1, 1j, -1j) if point.dtype.kind == "c" else (1, -1), point.shape)
    if point.dtype.kind == "c":
        signs = signs * np.exp(0.25j * np.pi)
    return np.asarray(scale * signs * rng.uniform(0.5, 1, point.shape))


def _uphill_direction(projection: Projection, path: KeyPath, rng: np.random.Generator) -> Array:
    """Along the gradient's signs, so a wrong scale adds up; in proportion, so no sign changes."""
    size = np.abs(finite_or_zero(projection.point[path]))
    gradient = projection.gradient[path]
    signs = np.where(gradient == 0, rng.choice((1, -1), size.shape), np.sign(gradient))
    return np.asarray(size * signs * rng.uniform(0.5, 1, size.shape))


def _locate(trial: _Trial, what: str) -> tuple[KeyPath, Finding]:
    """Halve the set of moving elements, keeping the half with the larger error, down to one."""
    projection, direction, outcome = trial
    sizes = [way.size for way in direction.values()]
    offsets = dict(zip(direction, itertools.accumulate(sizes, initial=0), strict=False))

    def only(start: int, stop: int) -> Direction:
        part = {}
        for path, way in direction.items():
            span = slice(max(start - offsets[path], 0), max(stop - offsets[path], 0))
            if way.flat[span].size:
                part[path] = np.zeros_like(way)
                part[path].flat[span] = way.flat[span]
        return part

    start, stop, residual = 0, sum(sizes), outcome.residual
    while stop - start > 1:
        middle = (start + stop) // 2
        lower = projection.residual(only(start, middle), outcome.steps)
        if abs(lower) >= abs(residual - lower):
            stop, residual = middle, lower
        else:
            start, residual = middle, residual - lower

    (path,) = only(start, stop)
    index = tuple(int(i) for i in np.unravel_index(start - offsets[path], direction[path].shape))
    way, given = direction[path][index], projection.gradient[path][index]
    measured = given + residual * way / abs(way) ** 2
    return path, Finding(
        kind="gradient",
        where=path.name,
        message=f"{at_element(index)}the {what} is {given:.10g} "
        f"but finite differences give {measured:.10g}",
        error=float(abs(measured - given)),
        # The whole direction's tolerance, in this element's share of the error.
        tolerance=float(abs(measured - given)) * outcome.tolerance / abs(outcome.residual),
        index=index,
    )


def _non_finite_gradients(run: Run, what: str) -> list[Finding]:
    findings = []
    for path in run.inputs.variables:
        gradient = widened(run.results[Quantity("gradient", path)])
        bad = ~np.isfinite(gradient).all(0) & np.isfinite(widened(run.inputs.arrays[path]))
        if bad.any():
            index = tuple(np.argwhere(bad)[0].tolist())
            findings.append(
                Finding(
                    kind="gradient",
                    where=path.name,
                    message=f"{at_element(index)}the {what} is NaN or infinite",
                    index=index,
                    hint="Likely a kink such as a norm or a root at 0, or a NaN in the branch that "
                    "`where` does not take. Guard the operation's input, not only its result.",
                )
            )
    return findings


def _backward_run(run: Run) -> Run:
    """The backward pass as a function of the inputs and the cotangent."""
    side, inputs = run.side, run.inputs
    floating = {path: array for path, array in run.outputs.items() if is_inexact(array)}
    seeds = {
        KeyPath(("cotangent", *path.keys), f"the cotangent of {path.name}"): (path, array)
        for path, array in run.cotangents(floating)[-1].items()
    }

    def backward(arrays: dict[KeyPath, Any]) -> list[Any]:
        cotangent = {output: arrays[seed] for seed, (output, _) in seeds.items()}
        return list(side.pullback(inputs, arrays, cotangent).values())

    arrays = {**inputs.arrays, **{seed: array for seed, (_, array) in seeds.items()}}
    return Run(
        type(side)(backward, side.name),
        Inputs.flat(arrays, (*inputs.variables, *seeds)),
        run.seed,
    )
