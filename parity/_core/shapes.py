"""A function's inputs with other lengths and strides, although their meaning is unknown."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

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


Cut = Callable[[Inputs, slice | Array], Candidate]


def axes_of(inputs: Inputs) -> list[tuple[int, Cut]]:
    """Each way to shorten the inputs, with the length of the axes that it shortens.

    The first ways shorten all axes of one length, and the rest only those at one position. Those are
    never separated, since a kernel that is given two batch sizes may write out of bounds.
    """
    axes = [
        (p, axis, size)
        for p, array in inputs.stored.items()
        for axis, size in enumerate(array.shape)
        if size > 1
    ]
    sizes = sorted({size for *_, size in axes}, reverse=True)
    groups = [[entry for entry in axes if entry[2] == size] for size in sizes]
    for entry in axes:
        if (aligned := [other for other in axes if other[1:] == entry[1:]]) not in groups:
            groups.append(aligned)

    def cutter(group: list[tuple[KeyPath, int, int]]) -> Cut:
        def cut(inputs: Inputs, keep: slice | Array) -> Candidate:
            arrays = dict(inputs.stored)
            for path, axis, _ in group:
                arrays[path] = arrays[path][(slice(None),) * axis + (keep,)]
            old = group[0][2]
            new = len(np.arange(old)[keep])
            valid = {
                path: _clip_indices(array, inputs.stored[path], old, min(old, new))
                for path, array in arrays.items()
            }
            changed = any(valid[path] is not array for path, array in arrays.items())
            same_length = [entry for entry in axes if entry[2] == old]
            return Candidate(
                inputs.updated(valid),
                inputs.updated(arrays) if changed else None,
                shapes_may_conflict=len(group) < len(same_length)
                and len({path for path, *_ in same_length}) > 1,
            )

        return cut

    return [(group[0][2], cutter(group)) for group in groups]


def _clip_indices(array: Array, unsliced: Array, old: int, new: int) -> Array:
    """Clip `array` for an axis of length `new`, if `unsliced` may be indices or lengths for `old`."""
    if array.dtype.kind not in "iu" or not array.size or int(unsliced.max()) > old:
        return array
    highest = new if int(unsliced.max()) == old else new - 1
    wide = array.astype(np.int64)
    valid = np.where(wide < -old, wide, wide.clip(-new, highest))  # a marker such as -100 stays
    return array if (valid == wide).all() else valid.astype(array.dtype)


def strided(example: Inputs) -> Iterator[tuple[str, Candidate]]:
    for kind, is_transposed in (("transposed memory", True), ("gaps between rows", False)):
        strides = {}
        for path, array in example.stored.items():
            room = [*array.shape[:-1], *(size + 3 for size in array.shape[-1:])]
            sizes = array.shape if is_transposed else room[::-1]
            steps = [math.prod(sizes[:axis]) for axis in range(array.ndim)]
            if array.ndim > 1:
                ordered = tuple(steps if is_transposed else steps[::-1])
                strides[path] = Strides(array.shape, ordered, from_torch=False)
        if strides:
            yield kind, Candidate(replace(example, strides=strides))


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
