"""How far two correct results may lie apart, element by element."""

import functools
from collections.abc import Sequence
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
    smallest_normal,
    typical,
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

    @property
    def rank(self) -> tuple[bool, float]:
        """Past the tolerance the larger error is the worse one; within it, the nearer to it."""
        return self.exceeded, self.error if self.exceeded else self.error / (self.tolerance or 1)

    def measurement(self, kind: Kind, where: str) -> Measurement:
        return Measurement(kind=kind, where=where, error=self.error, tolerance=self.tolerance)


class Allowance:
    """The difference that rounding explains at each element of `values`.

    It is worked out in blocks that fit the cache: a large model's gradients would need gigabytes
    of temporaries.

    Args:
        sensitivities: Each side's, of which the larger counts. Most checks pass without any.
        extra: More that is allowed, for each element.
    """

    def __init__(
        self,
        values: Array,
        precision: Precision,
        sensitivities: Sequence[Array] = (),
        extra: Array | None = None,
    ) -> None:
        self._shape, self._precision = values.shape, precision
        self._values = values.ravel()
        self._sensitivities = [sensitivity.ravel() for sensitivity in sensitivities]
        self._extra = None if extra is None else extra.ravel()
        errors = (sum(self._errors(span)) for span in _spans(values.size))
        peak = max((float(np.max(error)) for error in errors), default=0.0)
        usual = 0.0
        if sensitivities and values.size:
            rounding, moved = self._errors(slice(None, None, values.size // (16 * _BLOCK) | 1))
            usual = float(np.median(moved[moved > 0] if moved.any() else rounding))
        self._shared = _shared(peak, usual, precision)

    def array(self) -> Array:
        return self._allowed(slice(None)).reshape(self._shape)

    def worst_gap(self, values: Array, other: Array) -> Gap:
        """As the function `worst_gap`, between two arrays of this shape."""
        flat, other_flat = values.ravel(), other.ravel()
        gaps = []
        for span in _spans(values.size):
            gap = worst_gap(distance(flat[span], other_flat[span]), self._allowed(span))
            at = np.unravel_index(span.start + gap.at[0], self._shape)
            gaps.append(gap._replace(at=tuple(map(int, at))))
        return max(gaps, key=lambda gap: gap.rank, default=Gap(0.0, 0.0, ()))

    def _errors(self, span: slice) -> tuple[Array, Array]:
        rounding = _rounding(self._values[span], self._precision)
        moved = [sensitivity[span] for sensitivity in self._sensitivities]
        return rounding, functools.reduce(np.maximum, moved, np.zeros(1))

    def _allowed(self, span: slice) -> Array:
        rounding, moved = self._errors(span)
        if not is_inexact(self._values):
            return np.zeros_like(rounding)
        margins = _margins(self._precision)
        allowed = margins.magnitude * rounding + margins.sensitivity * moved + self._shared
        return np.asarray(allowed if self._extra is None else allowed + self._extra[span])


def strict_gap(values: Array, other: Array, precision: Precision) -> Gap:
    return Allowance(values, precision).worst_gap(values, other)


def relative_allowance(values: Array, rtol: float) -> Array:
    """`rtol` of each element or of a typical one, since a solver bounds the error of the whole."""
    size = np.abs(finite_or_zero(widened(values) * 1.0))
    # The median keeps a mask value from passing for typical.
    usual = min(typical(size), 16 * float(np.median(size[size > 0]))) if size.any() else 0.0
    return np.asarray(rtol * np.maximum(size, usual))


def raise_to_distance(most: Array, left: Array, right: Array) -> None:
    """Raise each element of the contiguous `most` to the finite distance between two arrays."""
    flat, left, right = most.reshape(-1), left.ravel(), right.ravel()
    for span in _spans(most.size):
        np.maximum(flat[span], finite_or_zero(distance(left[span], right[span])), out=flat[span])


def _spans(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]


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
