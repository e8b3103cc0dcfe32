"""Tells from an array's values that it was once rounded, and measures what that can change."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parity._core.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Array,
    Precision,
    epsilon,
    finite_or_zero,
    is_coarser,
    is_inexact,
    precision_of,
    widened,
)

_SAMPLE = 4096
_EXACT_BITS = 4  # numbers such as 0.5 and 0.875 are meant as they are


class Rounding(NamedTuple):
    """An operation that rounds to a narrower type than it was given, and where it is."""

    precision: Precision
    operation: str


class RoundedConstant(NamedTuple):
    """A table or a number that was rounded before the harness could widen it."""

    precision: Precision
    values: Array
    name: str


@functools.cache
def short_path(file: str) -> str:
    """A library's file from its package down; any other by its name."""
    _, installed, inside = Path(file).as_posix().rpartition("-packages/")
    return inside if installed else Path(file).name


def rounded_to(array: Array, *, computed: bool = False) -> Precision | None:
    """The narrow precision whose digits the array's fractions fill, whatever its dtype is now.

    Args:
        array: A constant or, with `computed`, a result from inputs that fill float64's digits.
        computed: Few digits are then no choice of the author's.
    """
    if not is_inexact(array):
        return None
    sample = _real_parts(array.ravel()[:: array.size // _SAMPLE | 1])
    mantissas, exponents = np.frexp(sample[np.isfinite(sample) & (sample != sample.round())])
    whole = np.abs(mantissas * 2.0**53).astype(np.int64)
    bits = 53 - np.log2(whole & -whole)
    most = bits.max(initial=0)
    if not _EXACT_BITS < most <= 24:
        return None
    if most > 11:
        return FLOAT32
    if is_coarser(precision_of(array), FLOAT32):
        return precision_of(array)
    # A ramp such as i / 256 is exact, and is that long only between its top two powers of 2.
    fills_digits = most in (8, 11) and len(set(exponents[bits == most])) > 1
    return (BFLOAT16 if most <= 8 else FLOAT16) if computed or fills_digits else None


def values_of(constants: Iterable[RoundedConstant]) -> Array:
    return np.unique(np.concatenate([np.empty(0), *(_real_parts(c.values) for c in constants)]))


def has_own_values(constant: RoundedConstant, shared: Array) -> bool:
    return bool(_is_rounded(_real_parts(constant.values), shared).any())


def perturb(constant: Array, precision: Precision, shared: Array, seed: int) -> Array:
    """`constant` as if it had been rounded otherwise, if it was rounded to `precision`.

    A value in `shared` stays: both sides hold it, so it cannot separate them. The direction follows
    from the value, so a constant moves alike wherever it is used.
    """
    if (found := rounded_to(constant)) is None or found != precision:
        return constant
    parts = _real_parts(constant)
    if not _is_rounded(parts, shared).any():
        return constant
    mixed = np.abs(parts).view(np.uint64) >> np.uint64(29)
    mixed = mixed * (np.random.default_rng(seed).bit_generator.random_raw() | np.uint64(1))
    signs = np.where(mixed >> np.uint64(63), 1, -1) * (np.isfinite(parts) & ~np.isin(parts, shared))
    moved = parts + signs * epsilon(precision) * _error_scale(constant, finite_or_zero(parts))
    wide = moved.view(complex) if constant.dtype.kind == "c" else moved
    return np.asarray(wide.reshape(constant.shape), constant.dtype)


def _error_scale(constant: Array, parts: Array) -> Array:
    """What each value's rounding error is in proportion to: as a rule, the value itself.

    A table of sines and cosines by position, known by its first row, has the error of its angles.
    """
    shape = constant.squeeze().shape
    rows = parts.reshape(shape[0] if len(shape) > 1 else 1, -1)
    if len(rows) == 1 or np.abs(rows).max() > 1 or not np.isin(rows[0], (0, 1)).all():
        return np.asarray(np.abs(parts))
    return np.repeat(np.maximum(np.arange(len(rows)) / 4, 1), rows.shape[1])


def _is_rounded(values: Array, shared: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values != values.round()) & ~np.isin(values, shared))


def _real_parts(array: Array) -> Array:
    return np.asarray(np.ascontiguousarray(widened(array).ravel()).view(float))
