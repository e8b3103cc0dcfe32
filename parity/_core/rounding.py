"""Detects from an array's values that it was rounded, and perturbs it by that rounding error.

A constant is perturbed in up to three runs, except for values that both sides have. A table of sines
and cosines is recognised by its first row, and its row `t` is perturbed by `t / 4` rounding errors, to
cover the error in its angles. An element that changes in those runs may differ by 3 times its own
change, plus 3 times the tensor's typical change.
"""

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
from parity._core.conventions import error_of_sines

_SAMPLE_SIZE = 4096
_EXACT_BITS = 4  # numbers such as 0.5 and 0.875 are exact, not rounded


class Rounding(NamedTuple):
    """An operation that rounds to a lower precision than its inputs have, and its location."""

    precision: Precision
    operation: str


class RoundedConstant(NamedTuple):
    """A table or a number that was rounded before the harness could widen it."""

    precision: Precision
    values: Array
    name: str


@functools.cache
def short_path(file: str) -> str:
    """A library's file relative to site-packages, or the base name of any other file."""
    _, installed, inside = Path(file).as_posix().rpartition("-packages/")
    return inside if installed else Path(file).name


def rounded_to(array: Array, *, computed: bool = False) -> Precision | None:
    """The low precision that the array's values appear to be rounded to, whatever its dtype is now.

    Args:
        array: A constant or, with `computed`, a result.
        computed: Whether it was computed from inputs that use all of float64's digits. A short
            mantissa is then the result of rounding, and not a number that someone chose.
    """
    if not is_inexact(array):
        return None
    sample = _real_parts(array.ravel()[:: array.size // _SAMPLE_SIZE | 1])
    mantissas, exponents = np.frexp(sample[np.isfinite(sample) & (sample != sample.round())])
    integers = np.abs(mantissas * 2.0**53).astype(np.int64)
    bits = 53 - np.log2(integers & -integers)
    max_bits = bits.max(initial=0)
    if not _EXACT_BITS < max_bits <= 24:
        return None
    if max_bits > 11:
        return FLOAT32
    if is_coarser(precision_of(array), FLOAT32):
        return precision_of(array)
    # A ramp such as i / 256 is exact, and uses that many bits only in its top binade.
    fills_digits = max_bits in (8, 11) and len(set(exponents[bits == max_bits])) > 1
    return (BFLOAT16 if max_bits <= 8 else FLOAT16) if computed or fills_digits else None


def values_of(constants: Iterable[RoundedConstant]) -> Array:
    return np.unique(np.concatenate([np.empty(0), *(_real_parts(c.values) for c in constants)]))


def has_own_values(constant: RoundedConstant, shared: Array) -> bool:
    return bool(_is_rounded(_real_parts(constant.values), shared).any())


def perturb(constant: Array, precision: Precision, shared: Array, seed: int) -> Array:
    """Perturb `constant` by one rounding error, if it was rounded to `precision`.

    Values in `shared` are unchanged: both sides have them, so they cannot cause a difference. The sign
    of each perturbation is a hash of the value, so it is the same wherever the constant is used.
    """
    if (found := rounded_to(constant)) is None or found != precision:
        return constant
    parts = _real_parts(constant)
    if not _is_rounded(parts, shared).any():
        return constant
    hashed = np.abs(parts).view(np.uint64) >> np.uint64(29)
    hashed = hashed * (np.random.default_rng(seed).bit_generator.random_raw() | np.uint64(1))
    signs = np.where(hashed >> np.uint64(63), 1, -1) * (
        np.isfinite(parts) & ~np.isin(parts, shared)
    )
    perturbed = parts + signs * epsilon(precision) * _error_scale(constant, finite_or_zero(parts))
    wide = perturbed.view(complex) if constant.dtype.kind == "c" else perturbed
    return np.asarray(wide.reshape(constant.shape), constant.dtype)


def _error_scale(constant: Array, parts: Array) -> Array:
    """The scale of each value's rounding error, which is usually the value itself."""
    shape = constant.squeeze().shape
    known = error_of_sines(parts.reshape(shape[0] if len(shape) > 1 else 1, -1))
    return np.asarray(np.abs(parts)) if known is None else known


def _is_rounded(values: Array, shared: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values != values.round()) & ~np.isin(values, shared))


def _real_parts(array: Array) -> Array:
    return np.asarray(np.ascontiguousarray(widened(array).ravel()).view(float))
