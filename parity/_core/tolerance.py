"""How far two correct results may lie apart, element by element."""

from typing import NamedTuple

import numpy as np

from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    finite_or_zero,
    is_inexact,
    largest,
    smallest_normal,
    widened,
)
from parity._report import Kind, Measurement


class _Margins(NamedTuple):
    magnitude: float  # rounding errors of the element itself
    sensitivity: float  # multiples of how far the element moves when the inputs are rounded
    neighbours: float  # multiples of the tensor's largest such error


# float64 has digits to spare: its bound is near 1e-12, and the faults of interest start at 1e-8.
_WIDE = _Margins(magnitude=4096, sensitivity=64, neighbours=16)
_NARROW = _Margins(magnitude=4, sensitivity=4, neighbours=2)
_OUTLIER = 4096
_BLOCK = 1 << 16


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


def tolerance(values: Array, precision: Precision, sensitivity: Array) -> Array:
    """The difference that rounding at `precision` explains at each element of `values`."""
    if not is_inexact(values):
        return np.zeros(values.shape)
    rounding = _rounding(values, precision)
    moving = sensitivity[sensitivity > 0]
    usual = float(np.median(moving if moving.size else rounding)) if values.size else 0.0
    shared = _shared(float((rounding + sensitivity).max(initial=0)), usual, precision)
    margins = _margins(precision)
    return np.asarray(margins.magnitude * rounding + margins.sensitivity * sensitivity + shared)


def strict_gap(values: Array, other: Array, precision: Precision) -> Gap:
    """The worst element by the tolerance without sensitivity, which most checks pass unprobed."""
    worst, worst_ratio = Gap(0.0, 0.0, ()), -1.0
    # In blocks that fit the cache: a large model's gradients would need gigabytes of temporaries.
    spans = [slice(start, start + _BLOCK) for start in range(0, values.size, _BLOCK)]
    flat, other_flat = values.ravel(), other.ravel()
    peak = max((largest(widened(flat[span])) for span in spans), default=0.0)
    shared = _shared(epsilon(precision) * peak, 0.0, precision)
    for span in spans:
        error = distance(flat[span], other_flat[span])
        allowed = _margins(precision).magnitude * _rounding(flat[span], precision) + shared
        allowed = allowed if is_inexact(values) else np.zeros_like(error)
        ratio = np.where(error == 0, 0, error / allowed)
        at = int(ratio.argmax())
        if ratio[at] > worst_ratio:
            index = tuple(map(int, np.unravel_index(span.start + at, values.shape)))
            worst = Gap(float(error[at]), float(allowed[at]), index)
            worst_ratio = ratio[at]
    return worst


def _margins(precision: Precision) -> _Margins:
    return _WIDE if precision == FLOAT64 else _NARROW


def _rounding(values: Array, precision: Precision) -> Array:
    # Frameworks differ on whether numbers below the normal range are flushed to 0.
    size = np.abs(finite_or_zero(widened(values)))
    return np.asarray(epsilon(precision) * size + smallest_normal(precision))


def _shared(largest_error: float, usual_error: float, precision: Precision) -> float:
    """A small element is often the difference of large ones, and has their error.

    The cap keeps an outlier, such as a mask value of -1e30, from excusing everything beside it.
    """
    cap = _OUTLIER * max(epsilon(precision), usual_error)
    return _margins(precision).neighbours * min(largest_error, cap)


def cancellation(wide: Array, narrow: Array) -> Array:
    """The rounding error of a float64 result, inferred from the same result in float32."""
    error = finite_or_zero(distance(wide, narrow))
    size = np.abs(finite_or_zero(wide))
    # With every float32 digit gone the error no longer scales. What cancelled is then taken to be
    # of order 1, as in `1 - tanh(x)^2`.
    all_lost = (error > size / 4) & (size > smallest_normal(FLOAT32))
    return np.asarray(epsilon(FLOAT64) * np.maximum(error / epsilon(FLOAT32), all_lost / 2))


def distance(left: Array, right: Array) -> Array:
    """`|left - right|`; 0 for the same NaN or infinity, and infinite for other non-finite pairs."""
    if not (is_inexact(left) or is_inexact(right)):
        return np.where(left == right, 0.0, np.maximum(np.abs(left.astype(float) - right), 1))
    left, right = widened(left), widened(right)
    gap = np.asarray(np.abs(left - right))
    undefined = np.isnan(gap)
    if undefined.any():
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        gap = np.where(undefined, np.where(same, 0, np.inf), gap)
    return gap


def worst_gap(error: Array, allowed: Array) -> Gap:
    """The largest error among the elements past their tolerance; if none is, the nearest to it."""
    if error.size == 0:
        return Gap(0.0, 0.0, ())
    failing = error > allowed
    ranking = np.where(failing, error, 0) if failing.any() else finite_or_zero(error / allowed)
    at = tuple(int(axis) for axis in np.unravel_index(ranking.argmax(), error.shape))
    return Gap(float(error[at]), float(allowed[at]), at)
