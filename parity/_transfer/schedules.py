"""Chooses the later steps at which two optimizers must be compared, to cover every step of a run.

Each optimizer gives a curve that is proportional to its learning rate. Where the ratio of the two curves
stays the same, a trial at one step speaks for all of them.
"""

import numpy as np

from parity._transfer.optimizer_state import OptimizerState, Position

_USUAL_RUN = (
    100_000  # steps, unless a scheduler's settings name more. torch takes a second for them.
)
_MAX_TRIALS = 64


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
    ours, theirs = (curve[: horizon + 1] for curve in curves)
    with np.errstate(all="ignore"):
        ratio = np.nan_to_num(ours / theirs, nan=0, posinf=-1)
    (changes,) = np.nonzero(~np.isclose(ratio[1:], ratio[:-1], rtol=1e-9, atol=0))
    changes += 1
    # Of a stretch of steps that all change, the first and the last are tried, and some between.
    is_inner = (np.diff(changes, prepend=-1) == 1) & (np.diff(changes, append=horizon + 2) == 1)
    chosen = {*_thinned(changes[~is_inner]), *_thinned(changes[is_inner])}
    chosen |= {10**power for power in range(len(str(horizon)))} | {horizon}
    return sorted(step for step in chosen if 0 < step <= horizon)


def until_zero(curve: np.ndarray) -> np.ndarray:
    """A run ends where its learning rate has fallen to 0. What a schedule does later is arbitrary."""
    (ends,) = np.nonzero((curve[1:] == 0) & (curve[:-1] != 0))
    return curve[: ends[0] + 2] if len(ends) else curve


def _thinned(steps: np.ndarray) -> list[int]:
    picks = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_TRIALS // 2)).astype(int)
    return [int(step) for step in steps[picks]]
