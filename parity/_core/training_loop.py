"""The steps and gradients that an optimizer is given, in either framework."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

MAX_STEPS_TAKEN = 2000  # a longer run is sampled
_FIRST_STEPS = 100
_SAMPLES = 200
_MAX_CORNERS = 32

# Settings beyond those in a torch optimizer's groups, which a hint may name.
LR_FACTOR = "lr factor"
EPS_IN_ROOT = "eps inside the root"


class Plan(NamedTuple):
    """The steps for a loop to take.

    A loop is a function `(start, gradients)` of two lists of arrays, with one entry for each leaf. It
    takes one step for each row of the gradients, and returns each leaf's value after every step.

    Attributes:
        steps: The steps to take, counted from 0. In between, only counters and schedules advance.
        absent: Whether each leaf has no gradient at each step.
        uses_objective: Whether the optimizers evaluate `objective` themselves, as L-BFGS does.
    """

    steps: Int[np.ndarray, " steps"]
    absent: Bool[np.ndarray, "steps leaves"]
    uses_objective: bool

    @property
    def skipped(self) -> Int[np.ndarray, " steps"]:
        """The number of steps that are skipped before each one that is taken."""
        return np.diff(self.steps, prepend=-1) - 1


def objective(params: Sequence[Any], start: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """A convex, non-quadratic loss built from the first gradients. It works in any framework."""
    total = 0
    for param, initial, (first, *_) in zip(params, start, (g[:1] for g in gradients), strict=True):
        size = abs(first).mean()
        square = (param - initial - first / size) ** 2
        total += ((abs(first) + size / 10) * ((1 + square) ** 0.5 + square / 2)).sum()
    return total


def sample_steps(total: int, schedules: Iterable[Sequence[float]]) -> Int[np.ndarray, " steps"]:
    """The first steps, a spread over the rest, and those where a schedule's slope changes most."""
    chosen = [
        np.arange(_FIRST_STEPS),
        np.geomspace(_FIRST_STEPS, total, _SAMPLES // 4),
        np.linspace(0, total, _SAMPLES),
        total - np.arange(4),
    ]
    for schedule in schedules:
        corners = 1 + np.argsort(-np.abs(np.diff(schedule, 2)))[:_MAX_CORNERS]
        chosen += [corners + offset for offset in (-1, 0, 1, 2)]
    return np.unique(np.concatenate(chosen).astype(int).clip(0, total - 1))
