"""Judges one derivative of a run by finite differences along a few directions."""

import math
import statistics
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    epsilon,
    finite_or_zero,
    is_inexact,
    narrowest,
    norm,
    typical,
    widened,
)
from parity._core.bisection import Trial, locate
from parity._core.differences import Projection
from parity._core.limits import state_limits
from parity._core.projections import ForwardProjection
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.side import differentiable
from parity._core.tolerance import cancellation
from parity._report import Finding, Measurement, Report, at_element

_MOST_INPUTS_NAMED = 4


class Derivative(NamedTuple):
    """What is tested, and what a report calls it."""

    projection: type[Projection]
    name: str


def examine(run: Run, derivative: Derivative, report: Report, accept: Accept) -> float:
    """Fill in the report. Returns the derivative's relative error, or 0 if it passes."""
    what = derivative.name
    if not _can_be_examined(run, derivative, report):
        return 0.0
    variables, precision, noise = run.inputs.variables, run.inputs.precision, 0.0

    def try_directions() -> list[Trial]:
        projections = (
            derivative.projection(run, draw, precision, noise, accept.rtol or 0.0)
            for draw in (0, 1)
        )
        return _try_directions(list(projections), variables)

    trials = try_directions()
    if not all(trial.outcome.clean for trial in trials):
        stated = accepted_precision(accept) if run.inspection.opaque else FLOAT64
        limit = narrowest(run.precision, stated)
        noise = _cancellation_noise(run) if limit == FLOAT64 else 0.0
        if noise or limit != precision:
            precision = limit
            trials = try_directions()
    if not trials[0].outcome.settled and not trials[1].outcome.failed:
        nearby = run.inputs.off_ties(epsilon(precision) ** 0.2, np.random.default_rng(run.seed))
        run = Run(run.side, nearby, run.seed)
        trials = try_directions()
        report.notes.append(
            f"These inputs are a non-differentiable point (a kink or a jump), so the {what} was "
            "checked beside them."
        )
    state_limits(report, [run], precision, accept)

    _record(trials, report, what)
    errors = [trial.relative_error for trial in trials if trial.outcome.failed]
    for _ in range(_MOST_INPUTS_NAMED):
        failure = next((trial for trial in trials if trial.outcome.failed), None)
        if failure is None:
            break
        path, finding = locate(failure, what)
        report.findings.append(finding)
        variables = tuple(other for other in variables if other != path)
        trials = try_directions() if variables else []
    return max(errors, default=0.0)


def _can_be_examined(run: Run, derivative: Derivative, report: Report) -> bool:
    """If not, the report says why."""
    floating = differentiable(run.outputs, run.side).values()
    if not any(np.isfinite(widened(array)).any() for array in floating):
        report.conclusive = False
        report.notes.append("No differentiable output holds a finite number.")
        return False
    if derivative.projection is ForwardProjection:
        undefined = _non_finite_tangents(run, derivative.name)
    else:
        undefined = _non_finite_gradients(run, derivative.name)
    report.findings += undefined
    return not undefined


def _record(trials: list[Trial], report: Report, what: str) -> None:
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


def _try_directions(projections: list[Projection], variables: Collection[KeyPath]) -> list[Trial]:
    rng = np.random.default_rng(projections[0].run.seed)
    trials = []
    for projection, make in zip(projections, (_even_direction, _uphill_direction), strict=True):
        for _ in range(2):  # a failure counts once a second direction of its kind repeats it
            direction = {path: make(projection, path, rng) for path in variables}
            outcome = projection.test(direction)
            if not outcome.failed:
                break
        trials.append(Trial(projection, direction, outcome))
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


def _non_finite_tangents(run: Run, what: str) -> list[Finding]:
    projection = ForwardProjection(run, 0, run.inputs.precision, 0.0, 0.0)
    return [
        Finding(kind="gradient", where=path.name, message=f"the {what} is NaN or infinite")
        for path, point in projection.point.items()
        if not math.isfinite(projection.slope({path: np.isfinite(point).astype(point.dtype)}))
    ]


def _non_finite_gradients(run: Run, what: str) -> list[Finding]:
    findings = []
    for path in run.inputs.variables:
        gradient = widened(run.results[Quantity("gradient", path)])
        bad = ~np.isfinite(gradient).all(0) & np.isfinite(widened(run.inputs.stored[path]))
        if bad.any():
            index = tuple(np.argwhere(bad)[0].tolist())
            findings.append(
                Finding(
                    kind="gradient",
                    where=path.name,
                    message=f"{at_element(index)}the {what} is NaN or infinite",
                    index=index,
                    hint="Likely a norm or a root at 0, which has no derivative, or a NaN in the branch that "
                    "`where` does not take. Guard the operation's input, not only its result.",
                )
            )
    return findings
