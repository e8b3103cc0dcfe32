"""Builds the right model's arrays from the left model's, and the reverse."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parity._core.arrays import Array
from parity._pairing.arrangement import Arrangement

Concatenate = Callable[[list[Any]], Any]


class Part(NamedTuple):
    """A span of an axis, or of each of its equal `groups`, as when each head holds q, k and v."""

    axis: int
    start: int
    stop: int
    groups: int = 1

    def of(self, array: Any) -> Any:
        """Return the part as a view, with one more axis if there are groups."""
        shape, axis = tuple(array.shape), self.axis
        if self.groups > 1:
            array, axis = (
                array.reshape(*shape[:axis], self.groups, -1, *shape[axis + 1 :]),
                axis + 1,
            )
        return array[(*[slice(None)] * axis, slice(self.start, self.stop))]

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (
            *whole[: self.axis],
            self.groups * (self.stop - self.start),
            *whole[self.axis + 1 :],
        )


class Region(NamedTuple):
    """A strided view of a contiguous array, with its offset and strides counted in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def between(cls, view: Array, whole: Array) -> "Region":
        offset = (view.ctypes.data - whole.ctypes.data) // whole.itemsize
        return cls(offset, view.shape, tuple(step // whole.itemsize for step in view.strides))

    @property
    def is_contiguous(self) -> bool:
        steps = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, steps, strict=True)
        )

    def of(self, whole: Array) -> Array:
        strides = [step * whole.itemsize for step in self.strides]
        return as_strided(whole.reshape(-1)[self.offset :], self.shape, strides)


class Addend(NamedTuple):
    """A second bias, whose first `rows` elements the right model adds to the first bias."""

    name: str
    rows: int


class Link(NamedTuple):
    """A left array or a `part` of it, which fills a right array or a `region` of it."""

    left_name: str  # for a tied array, its first name
    right_name: str
    arrangement: Arrangement
    part: Part | None = None
    region: Region | None = None
    addend: Addend | None = None
    paired_by: Literal["name", "execution", "order"] = "name"
    is_searched: bool = False  # its axis order was found by search, not from a built-in layer

    @property
    def size(self) -> int:
        return math.prod(self.arrangement.right_shape)

    @property
    def placement(self) -> tuple[Any, ...]:
        """Which elements it puts where, however it was found."""
        return self.left_name, self.right_name, self.arrangement, self.part, self.region

    @property
    def sources(self) -> list[str]:
        return [self.left_name, self.addend.name] if self.addend else [self.left_name]

    def value(self, weights: Mapping[str, Any], concatenate: Concatenate = np.concatenate) -> Any:
        array = weights[self.left_name]
        if self.addend:
            name, rows = self.addend
            array = concatenate([array[:rows] + weights[name][:rows], array[rows:]])
        if self.part:
            array = self.part.of(array).reshape(self.arrangement.left_shape)
        return self.arrangement.to_right(array)

    def extract(self, array: Array) -> Array:
        """Return the elements of a right array that this link fills."""
        piece = self.region.of(np.ascontiguousarray(array)) if self.region else array
        return piece.reshape(self.arrangement.right_shape)


class Assembly:
    """Builds one right array from its links. It is differentiable, and works in all frameworks."""

    def __init__(self, links: list[Link], shape: tuple[int, ...]) -> None:
        self.links = sorted(links, key=lambda link: link.region.offset if link.region else 0)
        self.shape = shape

    def __call__(
        self, weights: Mapping[str, Any], concatenate: Concatenate = np.concatenate
    ) -> Any:
        if self.links[0].region is None:
            return self.links[0].value(weights, concatenate)
        flat = concatenate([link.value(weights, concatenate).reshape(-1) for link in self.links])
        return (flat if self._order is None else flat[self._order]).reshape(self.shape)

    @cached_property
    def _order(self) -> Array | None:
        regions = [link.region for link in self.links if link.region]
        if all(region.is_contiguous for region in regions):
            return None
        indices = np.arange(math.prod(self.shape), dtype=np.int32)
        order = np.empty_like(indices)
        order[np.concatenate([region.of(indices).ravel() for region in regions])] = indices
        return order


def assemblies(links: Iterable[Link], right: Mapping[str, Any]) -> dict[str, Assembly]:
    grouped = defaultdict(list)
    for link in links:
        grouped[link.right_name].append(link)
    return {name: Assembly(group, tuple(right[name].shape)) for name, group in grouped.items()}


def invert_links(
    links: Iterable[Link], left: Callable[[str], Array], right: Callable[[str], Array]
) -> dict[str, Array]:
    """Return the linked left arrays, filled from the right ones. A sum goes to its first term."""
    arrays: dict[str, Array] = {}
    for link in links:
        arrays |= {name: left(name).copy() for name in link.sources if name not in arrays}
        target = link.part.of(arrays[link.left_name]) if link.part else arrays[link.left_name]
        values = link.arrangement.to_left(link.extract(right(link.right_name)))
        target[...] = values.reshape(target.shape)
        if link.addend:
            arrays[link.addend.name][: link.addend.rows] = 0
    return arrays
