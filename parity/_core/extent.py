"""Describes which elements of a tensor fail, since a kernel's faults fill whole rows or blocks."""

import numpy as np

from parity._core.arrays import Array

_FEWEST = 9  # a smaller tensor is read at a glance


def extent_of(failing: Array) -> str:
    """The end of a finding's message. It is empty if every element fails."""
    if failing.size < _FEWEST or failing.all() or not failing.any():
        return ""
    count = int(failing.sum())
    names = {
        failing.ndim - 2: "rows",
        failing.ndim - 1: "columns" if failing.ndim > 1 else "elements",
    }
    parts = [
        f"{names.get(axis, f'axis {axis} at')} {span}"
        for axis in range(failing.ndim if count > 1 else 0)
        if (span := _span(np.moveaxis(failing, axis, 0).reshape(failing.shape[axis], -1)))
    ]
    return f"; {count} of {failing.size} elements fail{': ' * bool(parts)}{'; '.join(parts)}"


def _span(flags: Array) -> str:
    """The positions along the first axis, if they are one stretch or evenly spaced."""
    at, size = np.flatnonzero(flags.any(1)), len(flags)
    steps = set(np.diff(at).tolist())
    if len(at) == size or len(steps) > 1:
        return ""
    if steps - {1}:
        return f"{at[0]} to {at[-1]} in steps of {steps.pop()}" if len(at) > 2 else ""
    end = "first" if at[0] == 0 else "last" if at[-1] == size - 1 else ""
    if len(at) == 1:
        return f"{at[0]} only"
    return f"{at[0]} to {at[-1]}" + f", the {end} {len(at)}" * bool(end)
