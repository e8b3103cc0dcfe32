"""How the right model's arrays are put together from the left one's, and back."""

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
    """A span of an axis or, as in heads that each hold q, k and v, of each of its equal `groups`."""

    axis: int
    start: int
    stop: int
    groups: int = 1

    def of(self, array: Any) -> Any:
        """A view, with one more axis if there are groups."""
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
    """Some elements of a contiguous array, by strides in elements."""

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
    """A second bias, whose first `rows` the right model adds to the first one's."""

    name: str
    rows: int


class Link(NamedTuple):
    """A left array or a `part` of it, which fills a right array or a `region` of it."""

    left_name: str  # of a tied array, its first name
    right_name: str
    arrangement: Arrangement
    part: Part | None = None
    region: Region | None = None
    addend: Addend | None = None
    paired_by: Literal["name", "execution", "order"] = "name"
    is_searched: bool = False  # the order of its axes is not that of a stock layer, but was tried

    @property
    def size(self) -> int:
        return math.prod(self.arrangement.right_shape)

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

    def held_in(self, array: Array) -> Array:
        """What a right array has in this link's place."""
        piece = self.region.of(np.ascontiguousarray(array)) if self.region else array
        return piece.reshape(self.arrangement.right_shape)


class Assembly:
    """The links that fill one right array. It serves NumPy, torch and JAX, and can be differentiated."""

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
        places = np.arange(math.prod(self.shape), dtype=np.int32)
        order = np.empty_like(places)
        order[np.concatenate([region.of(places).ravel() for region in regions])] = places
        return order


def assemblies(links: Iterable[Link], right: Mapping[str, Any]) -> dict[str, Assembly]:
    grouped = defaultdict(list)
    for link in links:
        grouped[link.right_name].append(link)
    return {name: Assembly(own, tuple(right[name].shape)) for name, own in grouped.items()}


def taken_back(
    links: Iterable[Link], left: Callable[[str], Array], right: Callable[[str], Array]
) -> dict[str, Array]:
    """The left arrays that the links touch, with the right values. A sum goes to its first term."""
    arrays: dict[str, Array] = {}
    for link in links:
        arrays |= {name: left(name).copy() for name in link.sources if name not in arrays}
        target = link.part.of(arrays[link.left_name]) if link.part else arrays[link.left_name]
        values = link.arrangement.to_left(link.held_in(right(link.right_name)))
        target[...] = values.reshape(target.shape)
        if link.addend:
            arrays[link.addend.name][: link.addend.rows] = 0
    return arrays
