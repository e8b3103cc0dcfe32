"""Keeps a check from changing the caller's state, and from disturbing the caller's other threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from parity._isolation.captured import restoring_captured
from parity._isolation.devices import placed_like
from parity._isolation.streams import private_streams

# A check changes settings that the frameworks keep for the whole process, so checks take turns.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def isolated(*functions: Any, args: Any = (), models: Any = ()) -> Iterator[None]:
    """The scope of one check. It will call the user's `functions`, and copies of `models`, on `args`."""
    with (
        _ONE_AT_A_TIME,
        silenced(),
        private_streams(),
        restoring_captured([functions, args]),
        placed_like(args, [functions, models]),
    ):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Silence this thread's warnings. `warnings.catch_warnings` would silence every thread's."""
    entry: Any = "ignore", _InThread(), Warning, None, 0
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(entry)


class _InThread:
    """Stands for a filter's pattern, and matches every message of the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _: str) -> bool:
        return threading.get_ident() == self._thread
