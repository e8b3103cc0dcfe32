"""Steps two widened loops together, until their weights part by more than rounding explains.

Rounding errors grow from step to step, and fast under Adam where a gradient is near 0. To measure
that, shadows of one loop start from weights that differ by a rounding error, and are stepped along.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parity._core.accept import Accept
from parity._core.arrays import FLOAT64, Precision, epsilon, is_inexact, max_abs, widened
from parity._core.tolerance import Tolerance, WorstElement, distance, relative_tolerance
from parity._training.loops import Trainee, Training
from parity._training.ranks import Weights
from parity._training.weights import Alignment

_SHADOWS = 3
_TABLE_MARGIN = 4  # a rounded table moves the weights less than rounding every weight does


class Step(NamedTuple):
    """Both sides' aligned weights before and after one step, which is counted from 1."""

    number: int
    before: list[Weights]
    after: list[Weights]
    worst_elements: dict[str, WorstElement]

    @property
    def failures(self) -> list[str]:
        return [name for name, worst in self.worst_elements.items() if worst.exceeded]

    @property
    def largest_update(self) -> float:
        return max(map(max_abs, self.updates(0).values()))

    def updates(self, side: int) -> Weights:
        return {n: widened(x) * 1.0 - self.before[side][n] for n, x in self.after[side].items()}


class Lockstep:
    """Iterating it yields each step.

    Args:
        precision: That of the models' own comparison, which is lower if one holds a rounded table.
    """

    def __init__(
        self,
        trainees: Sequence[Trainee],
        alignment: Alignment,
        precision: Precision,
        accept: Accept,
        seed: int,
    ) -> None:
        self.runs = [Training(trainee) for trainee in trainees]
        self.alignment, self._precision, self.rtol = alignment, precision, accept.rtol
        self._seed, self._shadows = seed, list[Training]()
        self.starts = self._aligned()

    def __iter__(self) -> Iterator[Step]:
        before = self.starts
        while all([run.advance() for run in self.runs]):  # noqa: C419
            after = self._aligned()
            yield Step(self.runs[0].steps, before, after, self._compare(*after))
            before = after

    def _aligned(self) -> list[Weights]:
        return [self.alignment.aligned(side, run.weights) for side, run in enumerate(self.runs)]

    def _compare(self, ours: Weights, theirs: Weights) -> dict[str, WorstElement]:
        spread = {name: np.zeros(array.shape) for name, array in ours.items()}
        moved = {name: widened(x) * 1.0 - self.starts[0][name] for name, x in ours.items()}

        def worst(name: str) -> WorstElement:
            extra, sensitivities = np.zeros(ours[name].shape), [spread[name]]
            if self._precision != FLOAT64:
                extra, sensitivities = _TABLE_MARGIN * (spread[name] + max_abs(spread[name])), []
            if self.rtol and is_inexact(ours[name]):
                extra = extra + relative_tolerance(moved[name], self.rtol)
            tolerance = Tolerance(ours[name], FLOAT64, sensitivities, np.asarray(extra))
            return tolerance.worst_element(ours[name], theirs[name])

        found = {name: worst(name) for name in ours}
        for number in range(_SHADOWS):
            if not (failing := [name for name, one in found.items() if one.exceeded]):
                break
            start, end = self._shadow(number)
            for name in failing:
                change = distance(widened(end[name]) * 1.0 - start[name], moved[name])
                spread[name] = np.asarray(np.fmax(spread[name], np.nan_to_num(change, posinf=0)))
                found[name] = worst(name)
        return found

    def _shadow(self, number: int) -> tuple[Weights, Weights]:
        """The left loop's, which is torch's if either is, and so needs no compiling."""
        if number == len(self._shadows):
            nudge = 2 * epsilon(self._precision)
            self._shadows.append(
                Training(self.runs[0].trainee, nudge=nudge, seed=self._seed + number)
            )
        shadow = self._shadows[number].after(self.runs[0].steps)
        return self.alignment.aligned(0, shadow.start), self.alignment.aligned(0, shadow.weights)
