"""How far two correct results may lie apart, element by element."""

from typing import NamedTuple

import numpy as np

from parity._arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    finite_or_zero,
    is_inexact,
    smallest_normal,
    widened,
)
from parity._report import Kind, Measurement


class _Margins(NamedTuple):
    magnitude: float  # rounding errors of the element itself
    movement: float  # multiples of how far the element moves when the inputs are rounded
    neighbours: float  # multiples of the tensor's largest such error


# float64 has digits to spare: its bound is near 1e-12, and the faults of interest start at 1e-8.
_WIDE = _Margins(magnitude=4096, movement=64, neighbours=16)
_NARROW = _Margins(magnitude=4, movement=4, neighbours=2)
_OUTLIER = 4096


class Gap(NamedTuple):
    """The worst element of a comparison."""

    error: float
    tolerance: float
    at: tuple[int, ...]

    @property
    def exceeded(self) -> bool:
        return self.error > self.tolerance

    def measurement(self, kind: Kind, where: str) -> Measurement:
        return Measurement(kind=kind, where=where, error=self.error, tolerance=self.tolerance)


def tolerance(values: Array, precision: Precision, movement: Array | None = None) -> Array:
    """The difference that rounding at `precision` explains at each element of `values`.

    Without `movement` this is a lower bound, which spares most passing checks the probing runs.
    """
    if not is_inexact(values):
        return np.zeros(values.shape)
    margins, eps = _WIDE if precision == FLOAT64 else _NARROW, epsilon(precision)
    # Frameworks differ on whether numbers below the normal range are flushed to 0.
    rounding = eps * np.abs(finite_or_zero(widened(values))) + smallest_normal(precision)
    bound = margins.magnitude * rounding
    usual = 0.0
    if movement is not None:
        bound = bound + margins.movement * movement
        moving = movement[movement > 0]
        usual = float(np.median(moving if moving.size else rounding))
        rounding = rounding + movement
    # A small element is often the difference of large ones, and has their error. The cap keeps an
    # outlier, such as a mask value of -1e30, from excusing everything beside it.
    shared = min(float(rounding.max(initial=0)), _OUTLIER * max(eps, usual))
    return np.asarray(bound + margins.neighbours * shared)


def cancellation(wide: Array, narrow: Array) -> Array:
    """The rounding error of a float64 result, inferred from the same result in float32."""
    error, size = finite_or_zero(distance(wide, narrow)), np.abs(finite_or_zero(wide))
    # With every float32 digit gone the error no longer scales. What cancelled is then taken to be
    # of order 1, as in `1 - tanh(x)^2`.
    all_lost = (error > size / 4) & (size > smallest_normal(FLOAT32))
    return np.asarray(epsilon(FLOAT64) * np.maximum(error / epsilon(FLOAT32), all_lost / 2))


def distance(left: Array, right: Array) -> Array:
    """`|left - right|`; 0 for the same NaN or infinity, and infinite for other non-finite pairs."""
    if not (is_inexact(left) or is_inexact(right)):
        return np.where(left == right, 0.0, np.maximum(np.abs(left.astype(float) - right), 1))
    left, right = widened(left), widened(right)
    apart = np.asarray(np.abs(left - right))
    undefined = np.isnan(apart)
    if undefined.any():
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        apart = np.where(undefined, np.where(same, 0, np.inf), apart)
    return apart


def worst_gap(error: Array, allowed: Array) -> Gap:
    """The largest error among the elements past their tolerance; if none is, the nearest to it."""
    if error.size == 0:
        return Gap(0.0, 0.0, ())
    failing = error > allowed
    ranking = np.where(failing, error, 0) if failing.any() else finite_or_zero(error / allowed)
    at = tuple(int(axis) for axis in np.unravel_index(ranking.argmax(), error.shape))
    return Gap(float(error[at]), float(allowed[at]), at)
