"""Helpers for arrays and precisions. The harness compares all results as NumPy arrays."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from jaxtyping import Shaped

from parity._frameworks import on_host

Array: TypeAlias = Shaped[np.ndarray, "..."]
Precision: TypeAlias = np.dtype[Any]
KeyT = TypeVar("KeyT")

FLOAT64: Precision = np.dtype(np.float64)
FLOAT32: Precision = np.dtype(np.float32)
FLOAT16: Precision = np.dtype(np.float16)
BFLOAT16: Precision = np.dtype(ml_dtypes.bfloat16)


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy, torch or JAX array, other than one of JAX's random keys."""
    has_values = hasattr(value, "__array__") and hasattr(value, "dtype")
    return has_values and not isinstance(value, type) and not str(value.dtype).startswith("key<")


def to_numpy(value: Any, *, copy: bool = True) -> Array:
    """Convert any array or number to NumPy. With `copy=False` the result may share its memory."""
    array = np.array(on_host(value), copy=copy or None)
    return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array


def is_inexact(array: Array) -> bool:
    """An 8-bit float is not: like an integer, it is a code that is passed on as it is."""
    return bool((array.dtype.kind in "fc" and array.itemsize > 1) or array.dtype == BFLOAT16)


def is_float8(dtype: Any) -> bool:
    return "float8" in str(dtype)


def is_constant(array: Array) -> bool:
    return bool(array.size and (array == array.flat[0]).all())


def precision_of(array: Array) -> Precision:
    """The dtype of a floating array, or of the real part of a complex one."""
    return np.dtype(ml_dtypes.finfo(array.dtype).dtype)


def precision_named(name: str) -> Precision:
    """Like `precision_of`, for a dtype name that all the frameworks share."""
    return np.dtype(ml_dtypes.finfo(getattr(ml_dtypes, name, name)).dtype)


def is_coarser(precision: Precision, other: Precision) -> bool:
    return epsilon(precision) > epsilon(other)


@functools.cache
def epsilon(precision: Precision) -> float:
    return float(ml_dtypes.finfo(precision).eps)


def smallest_normal(precision: Precision) -> float:
    return float(ml_dtypes.finfo(precision).smallest_normal)


def narrowest(*precisions: Precision) -> Precision:
    return max(precisions, key=epsilon, default=FLOAT64)


def at_precision(array: Array, precision: Precision) -> Array:
    """Cast a floating or complex array to `precision`. Other arrays are returned unchanged."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128 if precision == FLOAT64 else np.complex64, copy=False)
    return array.astype(precision, copy=False) if is_inexact(array) else array


def widened(array: Array) -> Array:
    return at_precision(array, FLOAT64)


def finite_or_zero(array: Array) -> Array:
    is_finite = np.isfinite(array)
    return np.asarray(array) if is_finite.all() else np.where(is_finite, array, 0)


def max_abs(array: Array) -> float:
    """The largest finite magnitude, or 0."""
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def norm(array: Array) -> float:
    """The L2 norm of the finite elements, without overflow or underflow in the squares."""
    peak = max_abs(array)
    return peak * float(np.linalg.norm(finite_or_zero(array) / peak)) if peak else 0.0


def typical_magnitude(array: Array) -> float:
    """The root mean square of the finite elements, or 1 if they are all 0."""
    return norm(array) / max(array.size, 1) ** 0.5 or 1.0


def grouped(sizes: Mapping[KeyT, int], limit: int) -> list[list[KeyT]]:
    """Split the keys, in order, into groups whose sizes sum to at most `limit` or that hold one key."""
    groups: list[list[KeyT]] = []
    room = 0
    for key, size in sizes.items():
        if size > room or not groups:
            groups.append([])
            room = limit
        groups[-1].append(key)
        room -= size
    return groups


def view_of(array: Array, spans: Iterable[slice]) -> Array:
    """Slice an array so that the result is a view, even if the array has no axes."""
    index: Any = (*spans, ...)
    return array[index]  # type: ignore[no-any-return]
