"""Finite differences along one direction, with the step chosen for the function."""

import itertools
import math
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


class Projection:
    """The scalar `cotangent . f(x)` near a run's inputs, and its gradient under test.

    `noise` is the function's rounding error, where that is known to exceed the usual.
    """

    def __init__(self, run: Run, draw: int, precision: Precision, noise: float) -> None:
        self._run, self._precision = run, precision
        floating = {p: a for p, a in run.outputs.items() if a.dtype.kind not in "biu"}
        self._centre = {path: widened(array) for path, array in floating.items()}
        cotangents = run.cotangents(floating)
        draw %= len(cotangents)
        self._cotangent = cotangents[draw]
        self.point = {p: widened(run.inputs.arrays[p]) for p in run.inputs.variables}
        self.gradient = {
            path: finite_or_zero(widened(run.results[Quantity("gradient", path)][draw]))
            for path in self.point
        }
        self.size = math.hypot(*(norm(self._cotangent[p] * y) for p, y in self._centre.items()))
        pull = math.hypot(*(norm(self.gradient[p] * x) for p, x in self.point.items()))
        self._noise = max(noise, epsilon(precision) * (self.size + pull))

    def test(self, direction: Direction) -> Outcome:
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
            moved = {
                path: at_precision(
                    np.asarray(self.point[path] + sign * step * way), self._precision
                )
                for path, way in direction.items()
            }
            # The move as it was rounded, so that rounding the inputs adds no error.
            predicted = sum(
                _dot(self.gradient[p], finite_or_zero(widened(x) - self.point[p]))
                for p, x in moved.items()
            )
            changes.append(self._change(moved) - predicted)
        up, down = changes
        if not math.isfinite(up + down):
            return None
        return Sample(step, (up - down) / (2 * step), (up + down) / (2 * step))

    def _change(self, moved: Direction) -> float:
        inputs = self._run.inputs
        arrays = {path: array.astype(inputs.arrays[path].dtype) for path, array in moved.items()}
        try:
            results = self._run.evaluate(inputs.updated(arrays), gradients=False)
        except SideError:
            return math.nan
        change = 0.0
        for path, centre in self._centre.items():
            output = results.get(Quantity("output", path))
            if output is None or output.shape != centre.shape:
                return math.nan
            # Subtracting before summing keeps the digits that a sum of outputs would lose.
            change += _dot(
                self._cotangent[path], np.where(np.isfinite(centre), widened(output) - centre, 0)
            )
        return change

    def _weigh(
        self, estimates: list[Estimate], samples: list[Sample], direction: Direction
    ) -> Outcome:
        """Judge by the most precise estimate, once every step has been tried."""
        # At the smallest steps, what still changes from one sample to the next is noise.
        jumps = [abs(b.residual - a.residual) * b.step for a, b in itertools.pairwise(samples[-4:])]
        measured = max(jumps, default=0.0)
        noise = max(self._noise, measured if measured < 1e-3 * self.size else 0.0)
        slope = sum(_dot(self.gradient[p], way) for p, way in direction.items())

        def within(share: float, estimate: Estimate) -> bool:
            derivative = abs(slope + estimate.residual)
            return estimate.truncation <= max(share * derivative, 4 * estimate.rounding(noise))

        settled = [estimate.outcome(noise) for estimate in estimates if within(1e-7, estimate)]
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
    # A smooth function's bend vanishes with the step; across a kink it does not.
    truncation = abs(residual - at_zero(residuals, (0, 2))) + abs(at_zero(bends, (0, 1, 3)))
    return Estimate(residual, truncation, tuple(steps.tolist()))


def _dot(left: Array, right: Array) -> float:
    return float((left.conj() * right).real.sum())
