"""How much two correct results may differ, element by element.

A tolerance is the sum of three terms: the element's magnitude times eps, since libraries round
functions differently; its sensitivity, since the function may be ill-conditioned; and the tensor's
largest such error, since a small element is often a difference of large ones. The third is capped at
4096 times the typical sensitivity, so that a mask value of -1e30 does not make every other element
pass.

Two equal runs may differ by 1024 eps and at most its root, as when atomic adds change the order of a
sum. A larger change between them counts as no sensitivity.
"""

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
    norm,
    smallest_normal,
    typical_magnitude,
    widened,
)
from parity._report import Kind, Measurement


class _Margins(NamedTuple):
    magnitude: float  # rounding errors of the element itself
    sensitivity: float  # multiples of the element's change when the inputs are rounded
    neighbours: float  # multiples of the tensor's largest such error


# float64 has digits to spare: its bound is near 1e-12, and real bugs start at 1e-8.
_FLOAT64_MARGINS = _Margins(magnitude=4096, sensitivity=64, neighbours=16)
_LOW_PRECISION_MARGINS = _Margins(magnitude=4, sensitivity=4, neighbours=2)
_OUTLIER_FACTOR = 4096
_REORDERING = 1024  # rounding errors; n terms added one by one make about the root of n
_BLOCK_SIZE = 1 << 16


class WorstElement(NamedTuple):
    """The error, tolerance and index of the worst element of a comparison."""

    error: float
    tolerance: float
    at: tuple[int, ...]

    @property
    def exceeded(self) -> bool:
        return self.error > self.tolerance

    @property
    def rank(self) -> tuple[bool, float]:
        """A sort key. Failures rank by their error, and the rest by error over tolerance."""
        return self.exceeded, self.error if self.exceeded else self.error / (self.tolerance or 1)

    def measurement(self, of: str, where: str) -> Measurement:
        kind: Kind = "gradient" if of == "gradient" else "output"
        return Measurement(kind=kind, where=where, error=self.error, tolerance=self.tolerance)


class Tolerance:
    """The difference that rounding explains at each element of `values`.

    It is computed in blocks that fit the cache, since a large model's gradients would otherwise need
    gigabytes of temporaries.

    Args:
        sensitivities: Each side's sensitivity, of which the larger is used. Most checks need none.
        extra: An additional tolerance for each element.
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
        errors = (np.add(*self._errors(span)).max() for span in _spans(values.size))
        peak = float(max(errors, default=0.0))
        usual = 0.0
        if sensitivities and values.size:
            rounding, change = self._errors(
                slice(None, None, values.size // (16 * _BLOCK_SIZE) | 1)
            )
            usual = float(np.median(change[change > 0] if change.any() else rounding))
        self._shared = _shared(peak, usual, precision)

    def array(self) -> Array:
        return self._allowed(slice(None)).reshape(self._shape)

    def worst_element(self, values: Array, other: Array) -> WorstElement:
        """The function `worst_element`, applied blockwise to two arrays of this shape."""
        flat, other_flat = values.ravel(), other.ravel()
        worst_elements = []
        for span in _spans(values.size):
            worst = worst_element(distance(flat[span], other_flat[span]), self._allowed(span))
            at = np.unravel_index(span.start + worst.at[0], self._shape)
            worst_elements.append(worst._replace(at=tuple(map(int, at))))
        return max(worst_elements, key=lambda worst: worst.rank, default=WorstElement(0.0, 0.0, ()))

    def _errors(self, span: slice) -> tuple[Array, Array]:
        rounding = _rounding(self._values[span], self._precision)
        change = [sensitivity[span] for sensitivity in self._sensitivities]
        return rounding, functools.reduce(np.maximum, change, np.zeros(()))

    def _allowed(self, span: slice) -> Array:
        rounding, change = self._errors(span)
        if not is_inexact(self._values):
            return np.zeros_like(rounding) if self._extra is None else self._extra[span]
        margins = _margins(self._precision)
        allowed = margins.magnitude * rounding + (margins.sensitivity * change + self._shared)
        return np.asarray(allowed if self._extra is None else allowed + self._extra[span])


def strict_comparison(
    values: Array, other: Array, precision: Precision, sensitivities: Sequence[Array] = ()
) -> WorstElement:
    return Tolerance(values, precision, sensitivities).worst_element(values, other)


def is_reordering(first: Array, second: Array, precision: Precision) -> bool:
    """Whether two results differ no more than two orders of a long sum may, as with atomic adds."""
    if first.shape != second.shape or not is_inexact(first):
        return np.array_equal(first, second)
    bound = min(_REORDERING * epsilon(precision), epsilon(precision) ** 0.5)
    size = np.abs(finite_or_zero(widened(first)))
    return bool((distance(first, second) <= bound * np.maximum(size, _usual_size(size))).all())


def relative_tolerance(values: Array, rtol: float) -> Array:
    """`rtol` of each element or of a typical one, since a solver bounds the error of the whole."""
    size = np.abs(finite_or_zero(widened(values) * 1.0))
    return np.asarray(rtol * np.maximum(size, _usual_size(size)))


def _usual_size(size: Array) -> float:
    """The median keeps a huge mask value from dominating it."""
    return (
        min(typical_magnitude(size), 16 * float(np.median(size[size > 0]))) if size.any() else 0.0
    )


def update_max_distance(maximum: Array, left: Array, right: Array) -> None:
    """Set the contiguous `maximum` to `max(maximum, |left - right|)`, where that is finite."""
    flat, left, right = maximum.reshape(-1), left.ravel(), right.ravel()
    for span in _spans(maximum.size):
        np.maximum(flat[span], finite_or_zero(distance(left[span], right[span])), out=flat[span])


def _spans(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK_SIZE) for start in range(0, size, _BLOCK_SIZE)]


def _margins(precision: Precision) -> _Margins:
    return _FLOAT64_MARGINS if precision == FLOAT64 else _LOW_PRECISION_MARGINS


def _rounding(values: Array, precision: Precision) -> Array:
    # Frameworks differ on whether numbers below the normal range are flushed to 0.
    size = np.abs(finite_or_zero(widened(values)))
    return np.asarray(epsilon(precision) * size + smallest_normal(precision))


def _shared(largest_error: float, usual_error: float, precision: Precision) -> float:
    """The tolerance that all elements share, since a small one is often a difference of large ones.

    The cap keeps an outlier, such as a mask value of -1e30, from making every other element pass.
    """
    cap = _OUTLIER_FACTOR * max(epsilon(precision), usual_error)
    return _margins(precision).neighbours * min(largest_error, cap)


def cancellation(wide: Array, narrow: Array, terms: float) -> Array:
    """The rounding error of a float64 result, inferred from the same result in float32."""
    error = finite_or_zero(distance(wide, narrow))
    size = np.abs(finite_or_zero(wide))
    # If float32 drops a whole term, the error no longer scales. What cancelled is then taken to be
    # of the order of `terms`, as of 1 in `1 - tanh(x)^2`.
    is_dropped = (error > size / 1024) & (size > smallest_normal(FLOAT32))
    unscaled = np.minimum(is_dropped * epsilon(FLOAT64) * terms / 2, error)
    return np.asarray(np.maximum(error * (epsilon(FLOAT64) / epsilon(FLOAT32)), unscaled))


def distance(left: Array, right: Array) -> Array:
    """`|left - right|`; 0 for the same NaN or infinity, and infinite for other non-finite pairs."""
    if not (is_inexact(left) or is_inexact(right)):
        return np.where(left == right, 0.0, np.maximum(np.abs(left.astype(float) - right), 1))
    left, right = widened(left), widened(right)
    difference = np.asarray(np.abs(left - right))
    undefined = np.isnan(difference)
    if undefined.any():
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        difference = np.where(undefined, np.where(same, 0, np.inf), difference)
    return difference


def relative_error(result: Array, target: Array) -> float:
    """The norm of the error over that of `target`. It is 1 if shapes or NaNs make them incomparable."""
    if result.shape != target.shape or np.isinf(errors := distance(result, target)).any():
        return 1.0
    return norm(errors) / (norm(widened(target) * 1.0) or norm(errors) or 1.0)


def worst_element(error: Array, allowed: Array) -> WorstElement:
    """The failing element with the largest error or, if none fails, the one nearest to failing."""
    if error.size == 0:
        return WorstElement(0.0, 0.0, ())
    failing = error > allowed
    ranking = np.where(failing, error, 0) if failing.any() else finite_or_zero(error / allowed)
    at = tuple(int(axis) for axis in np.unravel_index(ranking.argmax(), error.shape))
    return WorstElement(float(error[at]), float(allowed[at]), at)
