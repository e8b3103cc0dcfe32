"""Finite differences along one direction, with an adaptive step size.

The step starts at 2^-6 and shrinks, through at most 11 sizes. Every three successive central
differences are extrapolated to a step of 0. The tolerance is 8 times that estimate's own error, which
comes from truncation, rounding and any non-differentiable point within the step.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from parity._core.arrays import (
    Array,
    Precision,
    at_precision,
    epsilon,
    finite_or_zero,
    norm,
    widened,
)
from parity._core.errors import SideError
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run
from parity._core.side import differentiable

_FIRST_STEP = 2.0**-6
_MAX_STEPS = 11
_MARGIN = 8

Direction = Mapping[KeyPath, Array]


class Sample(NamedTuple):
    """One pair of evaluations, one step to each side of the inputs."""

    step: float
    residual: float  # the central difference minus the derivative under test
    slope_jump: float  # half the difference between the slopes on the two sides


class Estimate(NamedTuple):
    """Three successive samples, extrapolated to a step of 0 (Richardson)."""

    residual: float
    truncation: float
    steps: tuple[float, ...]

    def rounding(self, noise: float) -> float:
        return noise / self.steps[-1]

    def tolerance(self, noise: float) -> float:
        return _MARGIN * (self.truncation + self.rounding(noise))

    def outcome(self, noise: float) -> "Outcome":
        return Outcome(self.residual, self.tolerance(noise), self.steps)


class Outcome(NamedTuple):
    """The result of testing one direction.

    It is `converged` if some step size gave a usable derivative, and `clean` if that derivative matched
    as closely as the precision allows.
    """

    residual: float
    tolerance: float
    steps: tuple[float, ...]
    converged: bool = True
    clean: bool = False

    @property
    def failed(self) -> bool:
        return abs(self.residual) > self.tolerance


class Projection(ABC):
    """The scalar `cotangent . f(x)` near a run's inputs, and its derivative under test.

    Args:
        draw: The index of the run's cotangent to use.
        noise: The function's rounding error, if it is known to be unusually large.
        rtol: The relative error to allow in the derivative.

    Attributes:
        gradient: The gradient for each variable, or zeros in forward mode, which has none.
    """

    def __init__(
        self, run: Run, draw: int, precision: Precision, noise: float, rtol: float
    ) -> None:
        self.run, self._precision, self._rtol = run, precision, rtol
        self._centre = {p: widened(a) for p, a in differentiable(run.outputs, run.side).items()}
        cotangents = run.cotangents(self._centre)
        self._draw = draw % len(cotangents)
        self.cotangent = cotangents[self._draw]
        self.point = {path: widened(run.inputs.array(path)) for path in run.inputs.variables}
        self.gradient = self._gradient()
        self.size = math.hypot(*(norm(self.cotangent[p] * y) for p, y in self._centre.items()))
        self._noise = max(noise, epsilon(precision) * (self.size + self._input_sensitivity()))

    @abstractmethod
    def terms(self, direction: Direction, cotangent: Direction | None = None) -> list[Array]:
        """The terms that sum to the derivative along `direction`, by default under `cotangent`."""

    @abstractmethod
    def _gradient(self) -> dict[KeyPath, Array]: ...

    def slope(self, direction: Direction, cotangent: Direction | None = None) -> float:
        return sum(float(terms.sum()) for terms in self.terms(direction, cotangent))

    def test(self, direction: Direction) -> Outcome:
        """Compare the derivative along `direction` with finite differences."""
        outcome = self._converge(direction)
        if not self._rtol:
            return outcome
        size = sum(float(np.abs(terms).sum()) for terms in self.terms(direction))
        return outcome._replace(tolerance=outcome.tolerance + self._rtol * size)

    def column(self, direction: Direction, steps: tuple[float, ...]) -> dict[KeyPath, Array]:
        """Every output's derivative along `direction` by finite differences. It is empty on failure."""
        column = {path: np.zeros_like(centre) for path, centre in self._centre.items()}
        basis = (np.array(steps)[:, None] / steps[-1]) ** np.array([0, 2, 4])
        for step, weight in zip(steps, np.linalg.inv(basis)[0], strict=True):
            up, down = (self._changes(self._perturbed(direction, sign * step)) for sign in (1, -1))
            if up is None or down is None:
                return {}
            for path in column:
                column[path] += weight * (up[path] - down[path]) / (2 * step)
        return column

    def _input_sensitivity(self) -> float:
        """How much the scalar changes when each input changes by its own size."""
        signs = np.random.default_rng(0).choice
        deltas = {p: finite_or_zero(x) * signs((-1, 1), x.shape) for p, x in self.point.items()}
        return math.hypot(*map(norm, self.terms(deltas)))

    def _converge(self, direction: Direction) -> Outcome:
        """Shrink the step until the finite difference along `direction` converges."""
        samples: list[Sample] = []
        estimates: list[Estimate] = []
        step = _FIRST_STEP * (epsilon(self._precision) / 2**-52) ** 0.1
        for _ in range(_MAX_STEPS):
            sample = self.sample(direction, step)
            if sample is None:  # outside the function's domain
                samples.clear()
                step /= 64
                continue
            samples.append(sample)
            shrink = 4
            if len(samples) >= 3:
                estimates.append(latest := _extrapolate(samples[-3:]))
                rounding = latest.rounding(self._noise)
                # Not the latest: smaller steps would go on until rounding could explain any error.
                best = min(estimates, key=lambda estimate: estimate.tolerance(self._noise))
                if latest.truncation <= rounding and not best.outcome(self._noise).failed:
                    clean = best.truncation <= 16 * best.rounding(self._noise)
                    return best.outcome(self._noise)._replace(clean=clean)
                shrink = 16 if latest.truncation > 256 * rounding else 4
            step /= shrink
            if estimates and step < 4 * epsilon(self._precision):
                break
        return self._best_outcome(estimates, samples, direction)

    def residual(self, direction: Direction, steps: tuple[float, ...]) -> float:
        """The error of the derivative along `direction`, at step sizes that are known to work."""
        samples = [self.sample(direction, step) for step in steps]
        return _extrapolate([s for s in samples if s]).residual if all(samples) else 0.0

    def sample(self, direction: Direction, step: float) -> Sample | None:
        """None if the function raises or is not finite one step away."""
        changes = []
        for sign in (1, -1):
            perturbed = self._perturbed(direction, sign * step)
            if (outputs := self._changes(perturbed)) is None:
                return None
            # Use the step as it was rounded, so that rounding the inputs adds no error.
            delta = {p: finite_or_zero(widened(x) - self.point[p]) for p, x in perturbed.items()}
            change = sum(float(products(self.cotangent[p], y).sum()) for p, y in outputs.items())
            changes.append(change - self.slope(delta))
        up, down = changes
        if not math.isfinite(up + down):
            return None
        return Sample(step, (up - down) / (2 * step), (up + down) / (2 * step))

    def _perturbed(self, direction: Direction, step: float) -> Direction:
        return {
            path: at_precision(np.asarray(self.point[path] + step * tangent), self._precision)
            for path, tangent in direction.items()
        }

    def _changes(self, perturbed: Direction) -> dict[KeyPath, Array] | None:
        """Each output minus its value at the centre. Summing first would lose digits."""
        inputs = self.run.inputs
        arrays = {path: at_precision(array, inputs.precision) for path, array in perturbed.items()}
        try:
            results = self.run.evaluate(inputs.updated(arrays), gradients=False)
        except SideError:
            return None
        changes = {}
        for path, centre in self._centre.items():
            output = results.get(Quantity("output", path))
            if output is None or output.shape != centre.shape:
                return None
            changes[path] = np.where(np.isfinite(centre), widened(output) - centre, 0)
        return changes

    def _best_outcome(
        self, estimates: list[Estimate], samples: list[Sample], direction: Direction
    ) -> Outcome:
        """Use the most precise estimate, after every step size has been tried."""
        # At the smallest steps, what still changes from one sample to the next is noise.
        jumps = [abs(b.residual - a.residual) * b.step for a, b in itertools.pairwise(samples[-4:])]
        measured = max(jumps, default=0.0)
        noise = max(self._noise, measured if measured < 1e-3 * self.size else 0.0)
        slope = self.slope(direction)

        def within(rtol: float, estimate: Estimate) -> bool:
            derivative = abs(slope + estimate.residual)
            return estimate.truncation <= max(rtol * derivative, 4 * estimate.rounding(noise))

        converged = [
            estimate.outcome(noise)
            for estimate in estimates
            if within(max(1e-7, self._rtol), estimate)
        ]
        if not converged:
            return Outcome(0.0, math.inf, (), converged=False)
        best = min(converged, key=lambda outcome: outcome.tolerance)
        # A piecewise constant function looks flat at small steps. So a larger step is preferred if
        # it contradicts them and confirms the derivative.
        for other in (estimate.outcome(noise) for estimate in estimates if within(1e-2, estimate)):
            contradicts = abs(other.residual - best.residual) > other.tolerance + best.tolerance
            if contradicts and not other.failed:
                return other
        return best


def _extrapolate(samples: list[Sample]) -> Estimate:
    steps, residuals, slope_jumps = np.array(samples).T

    def at_zero(values: Array, powers: tuple[int, ...]) -> float:
        last = slice(-len(powers), None)
        basis = (steps[last, None] / steps[-1]) ** np.array(powers)
        return float(np.linalg.solve(basis, values[last])[0])

    residual = at_zero(residuals, (0, 2, 4))
    # The slope jump vanishes with the step for a smooth function, but not at a non-differentiable point.
    truncation = abs(residual - at_zero(residuals, (0, 2))) + abs(at_zero(slope_jumps, (0, 1, 3)))
    return Estimate(residual, truncation, tuple(steps.tolist()))


def products(left: Array, right: Array) -> Array:
    return np.asarray((left.conj() * right).real)
