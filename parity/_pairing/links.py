"""Builds the right model's arrays from the left model's, and the reverse."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from parity._core.arrays import Array
from parity._pairing.arrangement import Arrangement

Concatenate = Callable[[list[Any]], Any]


class Part(NamedTuple):
    """A span of an axis, or of each of its equal `groups`, as when each head holds q, k and v.

    With `row`, it is a span of that one matrix in a stack, as of one expert.
    """

    axis: int
    start: int
    stop: int
    groups: int = 1
    row: int | None = None

    def of(self, array: Any) -> Any:
        """Return the part as a view, with one more axis if there are groups."""
        array = array if self.row is None else array[self.row]
        shape, axis = tuple(array.shape), self.axis
        if self.groups > 1:
            array, axis = (
                array.reshape(*shape[:axis], self.groups, -1, *shape[axis + 1 :]),
                axis + 1,
            )
        return array[(*[slice(None)] * axis, slice(self.start, self.stop))]

    def fill(self, array: Array, values: Array) -> None:
        view = self.of(array)
        view[...] = values.reshape(view.shape)

    def is_apart_from(self, other: "Part") -> bool:
        if (self.row is None) != (other.row is None) or self.row != other.row:
            return None not in (self.row, other.row)
        is_alike = (other.axis, other.groups) == (self.axis, self.groups)
        return is_alike and (other.stop <= self.start or self.stop <= other.start)

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        whole = whole if self.row is None else whole[1:]
        return (
            *whole[: self.axis],
            self.groups * (self.stop - self.start),
            *whole[self.axis + 1 :],
        )


@dataclass(frozen=True, eq=False)
class Elements:
    """Any elements of an array in any order, by their flat indices."""

    indices: Array

    def of(self, array: Any) -> Any:
        return array.reshape(-1)[self.indices]

    def fill(self, array: Array, values: Array) -> None:
        array.flat[self.indices] = values.ravel()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elements) and np.array_equal(self.indices, other.indices)

    def __hash__(self) -> int:
        return hash(self.indices[:64].tobytes())


Selection = Part | Elements
PairedBy = Literal["name", "execution", "order", "converter"]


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
    part: Selection | None = None
    region: Region | None = None
    addend: Addend | None = None
    paired_by: PairedBy = "name"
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
    """Builds one right array from its links. It is differentiable, and works in all frameworks.

    An element that no link fills is 0.
    """

    def __init__(self, links: list[Link], shape: tuple[int, ...]) -> None:
        self.links = sorted(links, key=lambda link: link.region.offset if link.region else 0)
        self.shape = shape

    def __call__(
        self, weights: Mapping[str, Any], concatenate: Concatenate = np.concatenate
    ) -> Any:
        if self.links[0].region is None:
            return self.links[0].value(weights, concatenate)
        flat = concatenate([link.value(weights, concatenate).reshape(-1) for link in self.links])
        if len(flat) < math.prod(self.shape):
            flat = concatenate([flat, 0 * flat[:1]])
        return (flat if self._order is None else flat[self._order]).reshape(self.shape)

    @property
    def is_complete(self) -> bool:
        return sum(link.size for link in self.links) == math.prod(self.shape)

    @cached_property
    def _order(self) -> Array | None:
        regions = [link.region for link in self.links if link.region]
        if self.is_complete and all(region.is_contiguous for region in regions):
            return None
        indices = np.arange(math.prod(self.shape), dtype=np.int32)
        places = np.concatenate([region.of(indices).ravel() for region in regions])
        order = np.full_like(indices, len(places))
        order[places] = indices[: len(places)]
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
        values = link.arrangement.to_left(link.extract(right(link.right_name)))
        if link.part:
            link.part.fill(arrays[link.left_name], values)
        else:
            arrays[link.left_name][...] = values
        if link.addend:
            arrays[link.addend.name][: link.addend.rows] = 0
    return arrays
