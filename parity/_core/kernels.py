"""What can go wrong in a kernel besides its values: its memory accesses, and the interpreter."""

from collections.abc import Sequence

import numpy as np

from parity._core.arrays import Array, is_inexact, widened
from parity._core.definitions import definitions
from parity._core.program import Frame
from parity._core.rounding import short_path
from parity._report import Site

GRID = "the grid"  # the name of a launch's loop over its programs

# What fresh memory is filled with: a NaN whose payload survives arithmetic and every cast.
_UNWRITTEN_BITS = 0x7FFA << 48
UNWRITTEN = float(np.uint64(_UNWRITTEN_BITS).view(np.float64))


def is_unwritten(array: Array) -> Array:
    """Which elements come from memory that was allocated and never written."""
    if not is_inexact(array):
        return np.zeros(array.shape, bool)
    return np.asarray(np.abs(widened(array).real).view(np.uint64) == _UNWRITTEN_BITS)


class UninterpretableError(Exception):
    """A kernel uses something that only a GPU can run, so nothing is known of it."""


class OutOfBoundsError(IndexError):
    """A kernel was about to access memory outside its argument's storage.

    Args:
        stack: The launch, and then the calls inside the kernel.
    """

    is_in_backward = False

    def __init__(self, operation: str, description: str, stack: Sequence[Frame]) -> None:
        super().__init__(f"the {operation} at {place_of(stack[-1])} {description}")
        self._operation, self._stack = operation, stack

    def site(self, side: str) -> Site:
        """The access, and the lines that make its mask and its pointers."""
        access = self._stack[-1]
        lines = sorted([access[:2], *list(definitions(access))[:3]])
        calls = [
            f"{frame.file}:{frame.line} in {frame.function}" for frame in self._stack if frame.file
        ]
        return Site.at(side, lines, access[:2], self._operation, calls)


def place_of(frame: Frame) -> str:
    return f"{short_path(frame.file)}:{frame.line}"
