"""Checks of single settings, worded the same for every component."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any


def check_integer(name: str, value: Any, least: int = 0, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; pass an integer")
    if not least <= int(value) <= most:
        allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {allowed}")


def check_number(name: str, value: Any, most: float = math.inf, *, zero: bool = True) -> None:
    """Raise unless the value is finite and lies between 0 and `most`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; pass a number")
    if not (math.isfinite(value) and 0 <= float(value) <= most and (zero or value != 0)):
        upper = "finite" if most == math.inf else f"at most {most:g}"
        raise ValueError(
            f"{name} is {value}; it must be {'0 or more' if zero else 'above 0'} and {upper}"
        )


def check_format(saved: Any, kind: str, version: int) -> None:
    """Raise unless a saved dictionary, or a file's metadata, has this format and version."""
    found = saved.get("format") if isinstance(saved, Mapping) else None
    if found != kind:
        what = f"a {found!r}" if found else "something else"
        raise ValueError(f"expected a saved {kind!r}, but this is {what}")
    if str(saved.get("format_version")) != str(version):
        raise ValueError(
            f"this {kind!r} has format version {saved.get('format_version')}, and this gradtwin "
            f"reads version {version}; upgrade gradtwin"
        )
