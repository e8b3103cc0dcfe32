"""A function's inputs with other lengths and strides, although their meaning is unknown."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from parity._core.arrays import Array
from parity._core.inputs import Inputs, Strides
from parity._core.pytrees import KeyPath

_BLOCK_EDGES = (129, 17, 63, 33, 127, 65, 15, 31)
_MAX_GROWN = 1 << 20  # elements of all inputs


class Candidate(NamedTuple):
    """Inputs to try. The meaning of the function's arguments is unknown, so they may be invalid.

    Attributes:
        unclipped: The inputs before their integers were clipped. A failure must show in both.
        shapes_may_conflict: Whether other arrays may share the axis, or its length may be refused, so
            that an exception means nothing.
        control: The inputs with that axis shorter by one. If they raise too, its length is fixed.
        judges_accuracy: False for a longer sum, which saturates what follows as real use would not.
    """

    inputs: Inputs
    unclipped: Inputs | None = None
    shapes_may_conflict: bool = False
    control: Inputs | None = None
    judges_accuracy: bool = True


Axes = list[tuple[KeyPath, int]]
Cut = Callable[[Inputs, slice | Array], Candidate]
Layout = Literal["transposed memory", "gaps between rows", "a strided last axis"]


def axes_by_length(inputs: Inputs) -> dict[int, Axes]:
    """The axes of each length above 1, from the longest."""
    found: dict[int, Axes] = {}
    for path, array in inputs.stored.items():
        for axis, length in enumerate(array.shape):
            found.setdefault(length, []).append((path, axis))
    return {length: found[length] for length in sorted(found, reverse=True) if length > 1}


def axes_of(inputs: Inputs) -> list[tuple[int, Cut]]:
    """Each way to shorten the inputs, with the length of the axes that it shortens.

    The first ways shorten all axes of one length, and the rest only those at one position. Those are
    never separated, since a kernel that is given two batch sizes may write out of bounds.
    """

    def cut(axes: Axes, alike: Axes, inputs: Inputs, keep: slice | Array) -> Candidate:
        may_conflict = axes != alike and len({path for path, _ in alike}) > 1
        return cut_axes(inputs, axes, keep)._replace(shapes_may_conflict=may_conflict)

    by_length = axes_by_length(inputs)
    groups = list(by_length.items())
    for array in inputs.stored.values():
        for at, length in enumerate(array.shape):
            aligned = [(path, axis) for path, axis in by_length.get(length, ()) if axis == at]
            if aligned and (length, aligned) not in groups:
                groups.append((length, aligned))
    return [(length, partial(cut, axes, by_length[length])) for length, axes in groups]


def cut_axes(inputs: Inputs, axes: Axes, keep: slice | Array) -> Candidate:
    """Keep these entries of the axes, which have one length."""
    arrays = dict(inputs.stored)
    old = arrays[axes[0][0]].shape[axes[0][1]]
    for path, axis in axes:
        arrays[path] = arrays[path][(slice(None),) * axis + (keep,)]
    new = min(old, len(np.arange(old)[keep]))
    valid = {path: _clip_indices(x, inputs.stored[path], old, new) for path, x in arrays.items()}
    is_clipped = any(valid[path] is not array for path, array in arrays.items())
    return Candidate(inputs.updated(valid), inputs.updated(arrays) if is_clipped else None)


def _clip_indices(array: Array, unsliced: Array, old: int, new: int) -> Array:
    """Clip `array` for an axis of length `new`, if `unsliced` may be indices or lengths for `old`."""
    if array.dtype.kind not in "iu" or not array.size or int(unsliced.max()) > old:
        return array
    highest = new if int(unsliced.max()) == old else new - 1
    wide = array.astype(np.int64)
    valid = np.where(wide < -old, wide, wide.clip(-new, highest))  # a marker such as -100 stays
    return array if (valid == wide).all() else valid.astype(array.dtype)


def with_layout(inputs: Inputs, layout: Layout, paths: Iterable[KeyPath]) -> Inputs:
    """The same values with other strides. No two arrays get the same gaps, so a mix-up shows."""
    strides = {}
    for gap, path in enumerate(paths, 3):
        if (array := inputs.stored[path]).ndim < 2:
            continue
        *leading, last = range(array.ndim)
        innermost_first = {
            "transposed memory": [*leading, last],
            "gaps between rows": [last, *leading[::-1]],
            "a strided last axis": [*leading[::-1], last],
        }[layout]
        room = [array.shape[axis] for axis in innermost_first]
        room[0] += gap * (layout == "gaps between rows")
        steps = [math.prod(room[: innermost_first.index(axis)]) for axis in range(array.ndim)]
        strides[path] = Strides(array.shape, tuple(steps), from_torch=False)
    return replace(inputs, strides=strides)


def strided(example: Inputs) -> Iterator[tuple[str, Candidate]]:
    for layout in get_args(Layout):
        if (inputs := with_layout(example, layout, example.stored)).strides:
            yield layout, Candidate(inputs)


def resized(example: Inputs, rng: np.random.Generator) -> Iterator[tuple[str, Candidate]]:
    """Axes that end just before or after a kernel's block. Their new entries are near old ones."""
    for length, (size, cut) in itertools.product(_BLOCK_EDGES, axes_of(example)):
        keep = (
            np.resize(np.arange(size), length) if length < size else rng.integers(size, size=length)
        )
        inputs = (candidate := cut(example, keep)).inputs
        if length != size and inputs.size <= max(_MAX_GROWN, example.size):
            moved = inputs.jittered(1 / 4, rng)
            grown = inputs.updated({path: moved.array(path) for path in inputs.variables})
            candidate = candidate if length < size else Candidate(grown)
            yield (
                f"an axis of size {length}",
                candidate._replace(shapes_may_conflict=True, judges_accuracy=False),
            )
