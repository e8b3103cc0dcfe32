"""What an optimizer is given at each step, whichever framework it is in."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

MOST_STEPS = 2000  # a longer run is sampled
_FIRST_STEPS = 100
_SAMPLES = 200
_MOST_BENDS = 32

# Settings beyond those in a torch optimizer's groups, which a hint may name.
LR_FACTOR = "lr factor"
EPS_IN_ROOT = "eps inside the root"


class Plan(NamedTuple):
    """A loop is a function `(start, gradients)` of two lists of arrays, with one entry for each leaf.

    It returns each leaf's value after every step that it takes: one for each row of the gradients.

    Attributes:
        steps: The steps to take, counted from 0. Over a gap, only step counters and schedules move.
        absent: Where a leaf has no gradient.
        uses_objective: The optimizers evaluate `objective` themselves, as L-BFGS does.
    """

    steps: Int[np.ndarray, " steps"]
    absent: Bool[np.ndarray, "steps leaves"]
    uses_objective: bool

    @property
    def skipped(self) -> Int[np.ndarray, " steps"]:
        """How many steps are left out before each."""
        return np.diff(self.steps, prepend=-1) - 1


def objective(params: Sequence[Any], start: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """A convex loss that is not quadratic, made from the first gradients with operators alone."""
    total = 0
    for param, origin, (first, *_) in zip(params, start, (g[:1] for g in gradients), strict=True):
        size = abs(first).mean()
        square = (param - origin - first / size) ** 2
        total += ((abs(first) + size / 10) * ((1 + square) ** 0.5 + square / 2)).sum()
    return total


def sample_steps(total: int, schedules: Iterable[Sequence[float]]) -> Int[np.ndarray, " steps"]:
    """The first steps, a spread over the rest, and those around the schedules' sharpest bends."""
    chosen = [
        np.arange(_FIRST_STEPS),
        np.geomspace(_FIRST_STEPS, total, _SAMPLES // 4),
        np.linspace(0, total, _SAMPLES),
        total - np.arange(4),
    ]
    for schedule in schedules:
        bends = 1 + np.argsort(-np.abs(np.diff(schedule, 2)))[:_MOST_BENDS]
        chosen += [bends + offset for offset in (-1, 0, 1, 2)]
    return np.unique(np.concatenate(chosen).astype(int).clip(0, total - 1))
