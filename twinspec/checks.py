"""Checks of single settings and arrays, worded the same for every component."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

_KINDS = {"floating": ("float", "bfloat"), "integer": ("int", "uint"), "any": ("",)}


def check_integer(name: str, value: Any, least: int = 0, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; pass an integer")
    if not least <= int(value) <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {allowed}")


def check_number(name: str, value: Any, most: float = math.inf, *, zero: bool = True) -> None:
    """Raises unless the value is finite and lies between 0 and `most`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; pass a number")
    if not (math.isfinite(value) and 0 <= float(value) <= most and (zero or value != 0)):
        upper = "finite" if most == math.inf else f"at most {most:g}"
        raise ValueError(
            f"{name} is {value}; it must be {'0 or more' if zero else 'above 0'} and {upper}"
        )


def check_mask(name: str, mask: Any) -> None:
    """Raises unless an array of any framework holds only 0 and 1."""
    is_invalid = (mask != 0) & (mask != 1)
    if is_invalid.any():
        raise bad_mask(name, mask[is_invalid].reshape(-1)[0].item())


def bad_mask(name: str, value: Any) -> ValueError:
    return ValueError(
        f"{name} holds {value}; a mask must be 1 where a position counts and 0 elsewhere. "
        "Segment ids and additive masks are not taken as one"
    )


def check_format(saved: Any, kind: str, version: int) -> None:
    """Raises unless a saved dictionary, or a file's metadata, has this format and version."""
    found = saved.get("format") if isinstance(saved, Mapping) else None
    if found != kind:
        what = f"a {found!r}" if found else "something else"
        raise ValueError(f"expected a saved {kind!r}, but this is {what}")
    if str(saved.get("format_version")) != str(version):
        raise ValueError(
            f"this {kind!r} has format version {saved.get('format_version')}, and this gradtwin "
            f"reads version {version}; upgrade gradtwin"
        )


def check_array(
    name: str,
    array: Any,
    kind: str,
    shape: tuple[int | str, ...],
    reason: str = "",
    *,
    empty: bool = False,
) -> None:
    """Checks an array's dtype and shape, unless it is None.

    A string in `shape` matches any positive size, and also 0 if `empty` is set.
    """
    if array is None:
        return
    if not hasattr(array, "dtype"):
        raise TypeError(f"{name} is a {type(array).__name__}; pass an array")
    dtype = str(array.dtype).removeprefix("torch.")
    if not dtype.startswith(_KINDS[kind]):
        raise TypeError(f"{name} has dtype {dtype}; it must be {kind}")
    fits = len(array.shape) == len(shape) and all(
        (size > 0 or empty) if isinstance(expected, str) else size == expected
        for size, expected in zip(array.shape, shape, strict=True)
    )
    if not fits:
        raise ValueError(
            f"{name} has shape {_format_shape(array.shape)}; expected {_format_shape(shape)}{reason}"
        )


def _format_shape(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def unwrap_numbers(settings: Any) -> None:
    """Converts a frozen dataclass's NumPy scalars to Python's, which never lower an array's precision."""
    for name, value in vars(settings).items():
        if isinstance(value, np.generic):
            object.__setattr__(settings, name, value.item())
