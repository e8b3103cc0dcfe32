"""Finite differences along one direction, with the step chosen for the function."""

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
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.side import differentiable

_FIRST_STEP = 2.0**-6
_MOST_STEPS = 11
_MARGIN = 8

Direction = Mapping[KeyPath, Array]


class Sample(NamedTuple):
    """One pair of evaluations, a step to either side."""

    step: float
    residual: float  # the central difference, less the derivative under test
    bend: float  # half the difference between the slopes on the two sides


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
    """What one direction shows.

    It is `settled` if some step gave a usable derivative, and `clean` if that matched as closely
    as the precision allows.
    """

    residual: float
    tolerance: float
    steps: tuple[float, ...]
    settled: bool = True
    clean: bool = False

    @property
    def failed(self) -> bool:
        return abs(self.residual) > self.tolerance


class Projection(ABC):
    """The scalar `cotangent . f(x)` near a run's inputs, and its derivative under test.

    Args:
        draw: Which of the run's cotangents.
        noise: The function's rounding error, where that is known to exceed the usual.
        rtol: The relative error to allow in the derivative.

    Attributes:
        gradient: With respect to each variable, or zeros where the mode does not give it.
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
        self._noise = max(noise, epsilon(precision) * (self.size + self._pull()))

    @abstractmethod
    def terms(self, direction: Direction, cotangent: Direction | None = None) -> list[Array]:
        """What adds up to the derivative along `direction`, by default under its own cotangent."""

    @abstractmethod
    def _gradient(self) -> dict[KeyPath, Array]: ...

    def slope(self, direction: Direction, cotangent: Direction | None = None) -> float:
        return sum(float(terms.sum()) for terms in self.terms(direction, cotangent))

    def test(self, direction: Direction) -> Outcome:
        """Judge the derivative along `direction`."""
        outcome = self._settle(direction)
        if not self._rtol:
            return outcome
        size = sum(float(np.abs(terms).sum()) for terms in self.terms(direction))
        return outcome._replace(tolerance=outcome.tolerance + self._rtol * size)

    def column(self, direction: Direction, steps: tuple[float, ...]) -> dict[KeyPath, Array]:
        """Every output's derivative along `direction` by finite differences, or nothing."""
        column = {path: np.zeros_like(centre) for path, centre in self._centre.items()}
        basis = (np.array(steps)[:, None] / steps[-1]) ** np.array([0, 2, 4])
        for step, weight in zip(steps, np.linalg.inv(basis)[0], strict=True):
            up, down = (self._changes(self._moved(direction, way * step)) for way in (1, -1))
            if up is None or down is None:
                return {}
            for path in column:
                column[path] += weight * (up[path] - down[path]) / (2 * step)
        return column

    def _pull(self) -> float:
        """How far the scalar moves when each input moves by its own size."""
        signs = np.random.default_rng(0).choice
        moves = {p: finite_or_zero(x) * signs((-1, 1), x.shape) for p, x in self.point.items()}
        return math.hypot(*map(norm, self.terms(moves)))

    def _settle(self, direction: Direction) -> Outcome:
        """Shrink the step until the derivative along `direction` is settled, and judge it."""
        samples: list[Sample] = []
        estimates: list[Estimate] = []
        step = _FIRST_STEP * (epsilon(self._precision) / 2**-52) ** 0.1
        for _ in range(_MOST_STEPS):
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
                # Not the latest: smaller steps would go on until rounding excused any fault.
                best = min(estimates, key=lambda estimate: estimate.tolerance(self._noise))
                if latest.truncation <= rounding and not best.outcome(self._noise).failed:
                    clean = best.truncation <= 16 * best.rounding(self._noise)
                    return best.outcome(self._noise)._replace(clean=clean)
                shrink = 16 if latest.truncation > 256 * rounding else 4
            step /= shrink
            if estimates and step < 4 * epsilon(self._precision):
                break
        return self._weigh(estimates, samples, direction)

    def residual(self, direction: Direction, steps: tuple[float, ...]) -> float:
        """The error of the derivative along `direction`, at steps that are known to suit."""
        samples = [self.sample(direction, step) for step in steps]
        return _extrapolate([s for s in samples if s]).residual if all(samples) else 0.0

    def sample(self, direction: Direction, step: float) -> Sample | None:
        """None if the function raises or stops being finite a step away."""
        changes = []
        for sign in (1, -1):
            moved = self._moved(direction, sign * step)
            if (outputs := self._changes(moved)) is None:
                return None
            # The move as it was rounded, so that rounding the inputs adds no error.
            move = {p: finite_or_zero(widened(x) - self.point[p]) for p, x in moved.items()}
            change = sum(float(products(self.cotangent[p], y).sum()) for p, y in outputs.items())
            changes.append(change - self.slope(move))
        up, down = changes
        if not math.isfinite(up + down):
            return None
        return Sample(step, (up - down) / (2 * step), (up + down) / (2 * step))

    def _moved(self, direction: Direction, step: float) -> Direction:
        return {
            path: at_precision(np.asarray(self.point[path] + step * way), self._precision)
            for path, way in direction.items()
        }

    def _changes(self, moved: Direction) -> dict[KeyPath, Array] | None:
        """Each output less its value at the centre. Summing first would lose digits."""
        inputs = self.run.inputs
        arrays = {path: at_precision(array, inputs.precision) for path, array in moved.items()}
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

    def _weigh(
        self, estimates: list[Estimate], samples: list[Sample], direction: Direction
    ) -> Outcome:
        """Judge by the most precise estimate, once every step has been tried."""
        # At the smallest steps, what still changes from one sample to the next is noise.
        jumps = [abs(b.residual - a.residual) * b.step for a, b in itertools.pairwise(samples[-4:])]
        measured = max(jumps, default=0.0)
        noise = max(self._noise, measured if measured < 1e-3 * self.size else 0.0)
        slope = self.slope(direction)

        def within(share: float, estimate: Estimate) -> bool:
            derivative = abs(slope + estimate.residual)
            return estimate.truncation <= max(share * derivative, 4 * estimate.rounding(noise))

        settled = [
            estimate.outcome(noise)
            for estimate in estimates
            if within(max(1e-7, self._rtol), estimate)
        ]
        if not settled:
            return Outcome(0.0, math.inf, (), settled=False)
        best = min(settled, key=lambda outcome: outcome.tolerance)
        # A staircase looks flat to small steps. Where a larger step contradicts them and bears the
        # derivative out, it is believed.
        for other in (estimate.outcome(noise) for estimate in estimates if within(1e-2, estimate)):
            gap = abs(other.residual - best.residual) > other.tolerance + best.tolerance
            if gap and not other.failed:
                return other
        return best


def _extrapolate(samples: list[Sample]) -> Estimate:
    steps, residuals, bends = np.array(samples).T

    def at_zero(values: Array, powers: tuple[int, ...]) -> float:
        last = slice(-len(powers), None)
        basis = (steps[last, None] / steps[-1]) ** np.array(powers)
        return float(np.linalg.solve(basis, values[last])[0])

    residual = at_zero(residuals, (0, 2, 4))
    # A smooth function's bend vanishes with the step; across a non-differentiable point it does not.
    truncation = abs(residual - at_zero(residuals, (0, 2))) + abs(at_zero(bends, (0, 1, 3)))
    return Estimate(residual, truncation, tuple(steps.tolist()))


def products(left: Array, right: Array) -> Array:
    return np.asarray((left.conj() * right).real)
