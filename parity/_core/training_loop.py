"""The steps and gradients that an optimizer is given, in either framework.

Of a long run, about 400 steps are taken: the first 100, a spread over the rest, those where either
schedule's slope changes most, and those where the ratio of the two learning rates changes. For the
others, only schedules and integer step counters advance.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_STEPS_TAKEN = 2000  # a longer run is sampled
_FIRST_STEPS = 100
_SAMPLES = 200
_MAX_CORNERS = 32
_MAX_CHANGES = 32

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


def sample_steps(total: int, schedules: Sequence[Sequence[Any]]) -> Int[np.ndarray, " steps"]:
    """The first steps, a spread over the rest, and those where a slope or the sides' ratio changes.

    `schedules` has each optimizer's learning rates at every step, for each of its groups.
    """
    chosen = [
        np.arange(_FIRST_STEPS),
        np.geomspace(_FIRST_STEPS, total, _SAMPLES // 4),
        np.linspace(0, total, _SAMPLES),
        total - np.arange(4),
    ]
    for rates in itertools.product(*(groups or [np.ones(total)] for groups in schedules)):
        chosen.append(ratio_changes(*rates))
    for schedule in itertools.chain(*schedules):
        corners = 1 + np.argsort(-np.abs(np.diff(schedule, 2)))[:_MAX_CORNERS]
        chosen += [corners + offset for offset in (-1, 0, 1, 2)]
    return np.unique(np.concatenate(chosen).astype(int).clip(0, total - 1))


def ratio_changes(
    ours: Float[np.ndarray, " steps"], theirs: Float[np.ndarray, " steps"]
) -> Int[np.ndarray, " changes"]:
    """Steps at which the ratio of two curves changes. While it does not, one step speaks for all."""
    with np.errstate(all="ignore"):
        ratio = np.nan_to_num(ours / theirs, nan=0, posinf=-1)
    changes = 1 + np.flatnonzero(~np.isclose(ratio[1:], ratio[:-1], rtol=1e-9, atol=0))
    # Of a stretch of steps that all change, the first and the last count, and some between.
    is_inner = (np.diff(changes, prepend=-1) == 1) & (np.diff(changes, append=len(ours) + 1) == 1)
    return np.concatenate([_thinned(changes[~is_inner]), _thinned(changes[is_inner])])


def _thinned(steps: Int[np.ndarray, " steps"]) -> Int[np.ndarray, " fewer"]:
    return steps.take(np.linspace(0, len(steps) - 1, min(len(steps), _MAX_CHANGES)).astype(int))
