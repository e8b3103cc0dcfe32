"""Runs two loops that agree in float64 as they are written, and reports one that loses its updates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parity._core.arrays import is_inexact, norm, widened
from parity._report import Finding
from parity._training.loops import Training
from parity._training.stepping import Lockstep

_MANY = 0.1  # of the weights, or of the distance that they move
_OTHER_SIDE_FACTOR = 16


class _Outcome(NamedTuple):
    """A run as written, against the same side's widened run."""

    unmoved: float  # the share of the elements that only the widened run moves
    error: float  # the L2 error of the whole change in the weights, relative to that change
    worst: str
    dtype: str


def accuracy_findings(loops: Lockstep, names: Sequence[str]) -> Iterator[Finding]:
    """Raises `SideError` if a loop cannot run in its own dtypes."""
    outcomes = [_outcome(loops, side) for side in (0, 1)]
    for name, own, other in zip(names, outcomes, outcomes[::-1], strict=True):
        if own.unmoved > other.unmoved + _MANY:
            yield Finding(
                kind="precision",
                where=own.worst,
                message=f"in {own.dtype}, {own.unmoved:.0%} of {name}'s weights did not move, "
                f"against {other.unmoved:.0%} on the other side",
                cause="lost_updates",
                hint="An update under half of a weight's last digit is lost. Keep the weights, or a "
                "master copy of them, in float32.",
            )
        elif own.error > max(_MANY, _OTHER_SIDE_FACTOR * other.error):
            yield Finding(
                kind="precision",
                where=own.worst,
                message=f"as written, {name}'s weights end {own.error:.0%} of their way from where "
                f"they do in float64, against {other.error:.1%} on the other side",
                cause="cast",
                hint="Likely gradients or optimizer state in 16 bits, or a loss that overflows.",
            )


def _outcome(loops: Lockstep, side: int) -> _Outcome:
    wide = loops.runs[side]
    own = Training(wide.trainee, is_widened=False).after(wide.steps)

    def change(run: Training) -> dict[str, np.ndarray]:
        start, end = (loops.alignment.aligned(side, x) for x in (run.start, run.weights))
        return {n: widened(x) - widened(start[n]) for n, x in end.items() if is_inexact(x)}

    exact, found = change(wide), change(own)
    whole = np.hypot.reduce([*map(norm, exact.values()), 0])
    # Where the true change is 0, what the widened run shows is its own rounding.
    due = {n: np.abs(x) > 1e-6 * whole / x.size**0.5 for n, x in exact.items() if x.size}
    unmoved = {name: int((where & (found[name] == 0)).sum()) for name, where in due.items()}
    errors = {
        name: norm(found[name] - x)
        if (np.isfinite(found[name]) == np.isfinite(x)).all()
        else np.inf
        for name, x in exact.items()
    }
    worst = max(errors, key=errors.__getitem__)
    return _Outcome(
        sum(unmoved.values()) / (sum(int(where.sum()) for where in due.values()) or 1),
        float(np.hypot.reduce([*errors.values(), 0]) / (whole or 1)),
        worst,
        loops.alignment.aligned(side, own.weights)[worst].dtype.name,
    )
