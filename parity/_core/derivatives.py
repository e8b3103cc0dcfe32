"""Checks one derivative of a run against finite differences along a few directions.

The first direction has random signs, and gives every element about the same weight. The second follows
the signs of the gradient, in proportion to each input, so that a wrong scale adds up. A failure counts
only if it repeats along a new direction.
"""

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
    is_coarser,
    is_inexact,
    narrowest,
    norm,
    typical_magnitude,
    widened,
)
from parity._core.bisection import Trial, locate
from parity._core.differences import Projection
from parity._core.errors import SideError
from parity._core.half_precision import gradient_findings
from parity._core.limits import report_limits
from parity._core.projections import ForwardProjection, ReverseProjection
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run
from parity._core.side import differentiable
from parity._core.tolerance import cancellation
from parity._report import Finding, Measurement, Report, at_element

_MAX_INPUTS_REPORTED = 4


class Derivative(NamedTuple):
    """The derivative to test, and its name in a report."""

    projection: type[Projection]
    name: str


def check_derivative(run: Run, derivative: Derivative, report: Report, accept: Accept) -> float:
    """Fill in the report. Returns the derivative's relative error, or 0 if it passes."""
    label = derivative.name
    if not _can_be_checked(run, derivative, report):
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
        accepted = accepted_precision(accept) if run.inspection.opaque else FLOAT64
        limit = narrowest(run.precision, accepted)
        noise = _cancellation_noise(run) if limit == FLOAT64 else 0.0
        if noise or limit != precision:
            precision = limit
            trials = try_directions()
    if not trials[0].outcome.converged and not trials[1].outcome.failed:
        nearby = run.inputs.shifted_off_ties(
            epsilon(precision) ** 0.2, np.random.default_rng(run.seed)
        )
        run = Run(run.side, nearby, run.seed)
        trials = try_directions()
        report.notes.append(
            f"These inputs are at a non-differentiable point (a kink or a jump), so the {label} was "
            "checked at nearby inputs."
        )
    report_limits(report, [run], precision, accept)

    _add_measurements(trials, report, label)
    errors = [trial.relative_error for trial in trials if trial.outcome.failed]
    for _ in range(_MAX_INPUTS_REPORTED):
        failure = next((trial for trial in trials if trial.outcome.failed), None)
        if failure is None:
            break
        path, finding = locate(failure, label)
        report.findings.append(finding)
        variables = tuple(other for other in variables if other != path)
        trials = try_directions() if variables else []
    if not errors and is_coarser(precision, FLOAT32) and derivative.projection is ReverseProjection:
        found = list(gradient_findings(run, precision, accept.rtol or 0.0, label))
        report.findings += found
        errors = [finding.error for finding in found]
    return max(errors, default=0.0)


def _can_be_checked(run: Run, derivative: Derivative, report: Report) -> bool:
    """Whether there is a finite derivative to check. If not, the reason is added to the report."""
    floating = differentiable(run.outputs, run.side).values()
    if not any(np.isfinite(widened(array)).any() for array in floating):
        report.conclusive = False
        report.notes.append("No differentiable output contains a finite number.")
        return False
    if derivative.projection is ForwardProjection:
        undefined = _non_finite_tangents(run, derivative.name)
    else:
        undefined = _non_finite_gradients(run, derivative.name)
    report.findings += undefined
    return not undefined


def _add_measurements(trials: list[Trial], report: Report, label: str) -> None:
    converged = [trial.outcome for trial in trials if trial.outcome.converged]
    report.measurements += [
        Measurement(
            kind="gradient",
            where=f"{label} along direction {number}",
            error=abs(outcome.residual),
            tolerance=outcome.tolerance,
        )
        for number, outcome in enumerate(converged, 1)
    ]
    if not converged:
        report.conclusive = False
        report.notes.append("Finite differences did not converge at any step size.")


def _cancellation_noise(run: Run) -> float:
    """The outputs' rounding error if it is far larger than their size suggests, and otherwise 0."""
    try:
        float32_results = run.evaluate(run.inputs.at(FLOAT32), gradients=False)
    except SideError:
        return 0.0
    pairs = [
        (run.results.get(quantity, np.empty(0)), array)
        for quantity, array in float32_results.items()
    ]
    pairs = [
        (wide, array) for wide, array in pairs if is_inexact(wide) and wide.shape == array.shape
    ]
    noise = math.hypot(*(norm(cancellation(*pair, terms=1)) for pair in pairs))
    # What is left of a difference from 1, as in the tail of 1 + erf(x), is a multiple of its last digit.
    if all(((np.abs(wide) < 2**-26) & (wide.real % 2**-54 == 0)).all() for wide, _ in pairs):
        noise = max(noise, epsilon(FLOAT64) / 2)
    expected = epsilon(FLOAT64) * math.hypot(*(norm(wide) for wide, _ in pairs))
    return noise if noise > 100 * expected else 0.0


def _try_directions(projections: list[Projection], variables: Collection[KeyPath]) -> list[Trial]:
    rng = np.random.default_rng(projections[0].run.seed)
    trials = []
    for projection, make in zip(projections, (_uniform_direction, _ascent_direction), strict=True):
        for _ in range(
            2
        ):  # a failure counts only if a second direction of the same kind repeats it
            direction = {path: make(projection, path, rng) for path in variables}
            outcome = projection.test(direction)
            if not outcome.failed:
                break
        trials.append(Trial(projection, direction, outcome))
    return trials


def _uniform_direction(projection: Projection, path: KeyPath, rng: np.random.Generator) -> Array:
    """Random signs at one scale, so that every element has about the same weight."""
    point = projection.point[path]
    gradient_norm = norm(projection.gradient[path])
    # The distance over which the function changes by its own size, clipped between 1 and the input's.
    length_scale = projection.size / gradient_norm if gradient_norm else np.inf
    scale = statistics.median((length_scale, typical_magnitude(point), 1.0))
    signs = rng.choice((1, -1, 1j, -1j) if point.dtype.kind == "c" else (1, -1), point.shape)
    if point.dtype.kind == "c":
        signs = signs * np.exp(0.25j * np.pi)
    return np.asarray(scale * signs * rng.uniform(0.5, 1, point.shape))


def _ascent_direction(projection: Projection, path: KeyPath, rng: np.random.Generator) -> Array:
    """Follows the gradient's signs, so a wrong scale adds up. It is relative, so no input flips sign."""
    size = np.abs(finite_or_zero(projection.point[path]))
    gradient = projection.gradient[path]
    signs = np.where(gradient == 0, rng.choice((1, -1), size.shape), np.sign(gradient))
    return np.asarray(size * signs * rng.uniform(0.5, 1, size.shape))


def _non_finite_tangents(run: Run, label: str) -> list[Finding]:
    projection = ForwardProjection(run, 0, run.inputs.precision, 0.0, 0.0)
    return [
        Finding(kind="gradient", where=path.name, message=f"the {label} is NaN or infinite")
        for path, point in projection.point.items()
        if not math.isfinite(projection.slope({path: np.isfinite(point).astype(point.dtype)}))
    ]


def _non_finite_gradients(run: Run, label: str) -> list[Finding]:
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
                    message=f"{at_element(index)}the {label} is NaN or infinite",
                    index=index,
                    cause="non_differentiable_point",
                    hint="Likely a norm or a square root at 0, which has no derivative, or a NaN in "
                    "the branch that `where` does not select. Mask the operation's input as well as "
                    "its result.",
                )
            )
    return findings
