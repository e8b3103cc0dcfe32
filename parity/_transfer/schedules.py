"""Chooses the later steps at which two optimizers must be compared, to cover every step of a run.

Each optimizer gives a curve that is proportional to its learning rate. Where the ratio of the two curves
stays the same, a trial at one step speaks for all of them.
"""

import numpy as np

from parity._core.training_loop import ratio_changes
from parity._transfer.optimizer_state import OptimizerState, Position

_USUAL_RUN = 100_000  # steps, unless a scheduler's settings name more; torch takes a second


def later_steps(
    states: tuple[OptimizerState, OptimizerState],
    positions: tuple[Position, Position],
    steps_left: int | None,
) -> list[int]:
    """Return how many steps ahead each trial lies. Without `steps_left`, the schedules show the end."""
    horizon = steps_left
    if horizon is None:
        horizon = max(_USUAL_RUN, *(state.longest_setting + 1 for state in states))
    curves = []
    # A torch scheduler may end, or raise, long before the horizon.
    for state, position in sorted(
        zip(states, positions, strict=True), key=lambda x: x[0].is_endless
    ):
        curves.append(state.curve(position, horizon, stops_at_end=steps_left is None))
        horizon = len(curves[-1]) - 1
    chosen = set(ratio_changes(*(curve[: horizon + 1] for curve in curves)).tolist())
    chosen |= {10**power for power in range(len(str(horizon)))} | {horizon}
    return sorted(step for step in chosen if 0 < step <= horizon)


def until_zero(curve: np.ndarray) -> np.ndarray:
    """A run ends where its learning rate has fallen to 0. What a schedule does later is arbitrary."""
    (ends,) = np.nonzero((curve[1:] == 0) & (curve[:-1] != 0))
    return curve[: ends[0] + 2] if len(ends) else curve
