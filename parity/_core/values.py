"""Tells whether one side computes a number that the other does, in whatever layout.

In float64 nearly every intermediate number is unique, so a sample of a tensor identifies it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from parity._core.arrays import FLOAT32, Array, epsilon, is_inexact, widened

RealValues = Float[np.ndarray, " n"]

# How far apart two sides' values for the same number may be. After a deep model they differ by some
# 1e-14, and after a float32 table or kernel by a few of its rounding errors.
EXACT_RTOL, ROUNDED_RTOL = 1e-10, 16 * epsilon(FLOAT32)
_POSITIONS = np.random.default_rng(0).integers(1 << 40, size=1024)


class ValueIndex:
    """The distinctive numbers of some tensors, sorted so that any number can be looked up."""

    def __init__(self, tensors: Sequence[RealValues]) -> None:
        self.sizes = np.array([len(tensor) for tensor in tensors], int)
        self._unsorted = np.concatenate([*tensors, [-np.inf, np.inf]])
        self._values = np.sort(self._unsorted)

    def gaps(self, numbers: RealValues) -> RealValues:
        """The distance from each number to the nearest one here."""
        above = self._values.searchsorted(numbers)
        return np.asarray(
            np.minimum(self._values[above] - numbers, numbers - self._values[above - 1])
        )

    def counts(self, numbers: RealValues, rtol: float) -> Array:
        """For each tensor, how many of the numbers it has, to within `rtol`."""
        radius = rtol * np.abs(numbers)
        starts = np.searchsorted(self._values, numbers - radius)
        stops = np.searchsorted(self._values, numbers + radius, "right")
        hits = [
            t for a, b in zip(starts, stops, strict=True) for t in {*self._owners[a:b].tolist()}
        ]
        return np.bincount(np.array(hits, int), minlength=len(self.sizes))

    @cached_property
    def _owners(self) -> Array:
        sizes = [*self.sizes, 2]
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[np.argsort(self._unsorted)]


def sample_of(values: RealValues, size: int = len(_POSITIONS)) -> RealValues:
    return values[_POSITIONS[:size] % len(values)] if len(values) > size else values


def real_values(value: Any) -> RealValues:
    """The real numbers in a floating array. Anything else gives an empty array."""
    if not (isinstance(value, np.ndarray) and is_inexact(value)):
        return np.empty(0)
    return (value if value.dtype == np.float64 else widened(value)).ravel("K").view(np.float64)


def non_integers(values: RealValues) -> RealValues:
    """Drop integers, masks and infinities, which would match by chance."""
    return np.asarray(values[np.isfinite(values) & (values != np.rint(values))])
