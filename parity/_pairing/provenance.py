"""Reads from a converter where each element of the port comes from, without running either model.

The converter is given each element's number, so whatever it only moves names its source. For any other
array, changing the sources shows which of them it is computed from.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from parity._core.arrays import Array, is_inexact, widened
from parity._pairing.arrangement import Arrangement, in_order
from parity._pairing.converter import Converter
from parity._pairing.links import Elements, Link, Part, Region, Selection

_BITS = 8  # of a number that are passed at a time, since bfloat16 holds no more
_MAX_AXES = 5  # whose orders are all tried
_RNG = np.random.default_rng(0)
# Values of both signs and many sizes that every dtype holds. Their count is prime, so no stride repeats them.
_PROBE = (
    _RNG.integers(128, 256, 4093)
    * _RNG.choice((-1.0, 1.0), 4093)
    / 2.0 ** _RNG.integers(5, 16, 4093)
)


class Provenance:
    """It raises whatever the converter does on values that are not the original's own.

    Attributes:
        targets: The port's arrays that the converter returns.
        links: From the torch model to the other, for the arrays whose elements are only moved.
        computed: The sources of each other array that has any. None of them is linked.
    """

    def __init__(self, converter: Converter, *, is_reversed: bool) -> None:
        self.converter, self._is_reversed = converter, is_reversed
        self._state = {n: x for n, x in converter.state().items() if is_inexact(x) and x.size}
        self._starts = np.cumsum([0, *(x.size for x in self._state.values())])
        self.targets, moves = self._moves()
        links = {name: list(self._links_to(name, moves.pop(name))) for name in list(moves)}
        self.computed = self._dependencies([name for name in self.targets if name not in links])
        # An array's gradient is compared either through its links or through the converter.
        sources = {name: {self._source(k) for k in found} for name, found in links.items()}
        unfit = self._not_filled_once([link for found in links.values() for link in found])
        while tied := [
            name
            for name in links
            if not sources[name].isdisjoint(unfit.union(*self.computed.values()))
        ]:
            self.computed |= {name: sources[name] for name in tied}
            links = {name: found for name, found in links.items() if name not in tied}
        self.links = [link for found in links.values() for link in found]

    @cached_property
    def sources(self) -> set[str]:
        return set(map(self._source, self.links)).union(*self.computed.values())

    def _source(self, link: Link) -> str:
        return link.right_name if self._is_reversed else link.left_name

    def _moves(self) -> tuple[list[str], dict[str, Array]]:
        """The converter's arrays, and the source's number for each element of those that are moved."""
        total = int(self._starts[-1])
        dtype: Any = np.int32 if total < 1 << 24 else np.int64

        def converted(values: Array, shift: int) -> dict[str, Array]:
            """With `values[number >> shift]` in each element, counted round and round."""
            state = {}
            for (name, own), start in zip(self._state.items(), self._starts, strict=False):
                places = (np.arange(start, start + own.size, dtype=dtype) >> shift) % len(values)
                state[name] = values.astype(own.dtype)[places].reshape(own.shape)
            with np.errstate(all="ignore"):
                return self.converter.converted(state)

        probed = converted(_PROBE, 0)
        numbers = {n: np.zeros(x.shape, dtype) for n, x in probed.items() if x.dtype.kind in "fV"}
        for shift in range(0, max(total - 1, 1).bit_length(), _BITS):
            for name, digits in converted(np.arange(1.0, (1 << _BITS) + 1), shift).items():
                if name in numbers:
                    digits = np.nan_to_num(digits.astype(np.float32)).clip(1, 1 << _BITS)
                    numbers[name] += (digits.astype(dtype) - 1) * (1 << shift)
        return list(probed), {
            name: x
            for name, x in numbers.items()
            if x.size and x.max() < total and (_PROBE[x % len(_PROBE)] == probed[name]).all()
        }

    def _links_to(self, target: str, numbers: Array) -> Iterator[Link]:
        names, flat = list(self._state), numbers.ravel()
        owners = self._starts.searchsorted([flat.min(), flat.max()], "right") - 1
        if is_shared := owners[0] != owners[1]:
            owners = self._starts.searchsorted(flat, "right") - 1
        for owner in np.flatnonzero(np.bincount(owners)):
            places = np.flatnonzero(owners == owner) if is_shared else np.arange(flat.size)
            name, taken = names[owner], flat[places] - self._starts[owner]
            ends = [(name, self._state[name].shape, taken), (target, numbers.shape, places)]
            if self._is_reversed:
                order = taken.argsort()
                ends = [(n, shape, x[order]) for n, shape, x in reversed(ends)]
            yield _link(*ends[0], *ends[1])

    def _not_filled_once(self, links: list[Link]) -> set[str]:
        """The sources for which no links can put each element of a right array in its place."""
        by_name: dict[str, list[Link]] = {}
        for link in links:
            by_name.setdefault(link.right_name, []).append(link)
        unfit = set[str]()
        for name, found in by_name.items():
            model = self.converter.original if self._is_reversed else self.converter.port
            counts = np.zeros(math.prod(model.arrays[name].shape), np.int8)
            for link in found:
                (link.region.of(counts) if link.region else counts)[...] += 1
            if (counts != 1).any() or sum(link.size for link in found) != counts.size:
                unfit.update(map(self._source, found))
        return unfit

    def _dependencies(self, targets: list[str]) -> dict[str, set[str]]:
        """Halves of the sources are changed together, which leaves few to change one by one."""
        if not targets:
            return {}
        state = {name: _changed(array) for name, array in self._state.items()}
        before = self.converter.converted(state)

        def affected(names: Collection[str]) -> set[str]:
            after = self.converter.converted(state | {n: _changed(state[n]) for n in names})
            return {n for n in targets if before[n].tobytes() != after[n].tobytes()}

        suspects = {name: set(state) for name in affected(state)}
        for bit, value in itertools.product(
            range(len(state).bit_length() * bool(suspects)), (0, 1)
        ):
            half = {name for at, name in enumerate(state) if at >> bit & 1 == value}
            for name in suspects.keys() - affected(half):
                suspects[name] -= half
        for source in {name for names in suspects.values() if len(names) > 1 for name in names}:
            for name in suspects.keys() - affected([source]):
                suspects[name].discard(source)
        return {name: suspects[name] for name in targets if suspects.get(name)}


def _changed(array: Array) -> Array:
    """Other values of the same signs. Each differs from its neighbour, or a norm would undo the change."""
    values = widened(array)
    steps = np.resize(np.linspace(0.1, 0.4, 7), array.shape)
    return np.asarray(values * (1 + steps) + np.where(values.real < 0, -steps, steps), array.dtype)


def _link(
    left_name: str,
    left_shape: tuple[int, ...],
    taken: Array,
    right_name: str,
    right_shape: tuple[int, ...],
    places: Array,
) -> Link:
    """The link that puts the left elements `taken` in these right `places`, which are in order."""
    region = _region(places)
    if places.size == math.prod(right_shape) and region.is_contiguous:
        part, arrangement = _selection(taken.reshape(right_shape), left_shape)
        return Link(left_name, right_name, arrangement, part, paired_by="converter")
    part, arrangement = _selection(
        taken[: math.prod(region.shape)].reshape(region.shape), left_shape
    )
    return Link(left_name, right_name, arrangement, part, region, paired_by="converter")


def _region(places: Array) -> Region:
    """The strided view that holds these places or, if there is none, their first only."""
    shape: list[int] = []
    strides: list[int] = []
    while len(places) > 1:
        steps = np.diff(places)
        length = int((steps != steps[0]).argmax()) + 1 if (steps != steps[0]).any() else len(places)
        rows = places[: len(places) // length * length].reshape(-1, length)
        if rows.size < len(places) or (np.diff(rows) != steps[0]).any() or not steps[0]:
            return Region(int(places[0]), (), ())
        shape, strides, places = [length, *shape], [int(steps[0]), *strides], rows[:, 0]
    return Region(int(places[0]), tuple(shape), tuple(strides))


def _selection(taken: Array, shape: tuple[int, ...]) -> tuple[Selection | None, Arrangement]:
    """A span of one axis in some order of the axes, if that is what they are. That costs no lookup."""
    ends = np.unravel_index([taken.min(), taken.max()], shape or (1,))
    spans = [Part(axis, int(a), int(b) + 1) for axis, (a, b) in enumerate(ends[: len(shape)])]
    part = next((x for x in spans if x.stop - x.start < shape[x.axis]), None)
    numbers = np.arange(math.prod(shape), dtype=taken.dtype).reshape(shape)
    numbers = part.of(numbers) if part else numbers
    if numbers.size == taken.size and numbers.ndim <= _MAX_AXES:
        for axes in itertools.permutations(range(numbers.ndim)):
            moved = numbers.transpose(axes)
            if all(np.array_equal(moved.flat[:n], taken.flat[:n]) for n in (4096, None)):
                return part, Arrangement(numbers.shape, axes, taken.shape)
    return Elements(taken.astype(np.int32)), Arrangement(
        taken.shape, in_order(taken.ndim), taken.shape
    )
