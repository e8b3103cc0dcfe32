"""Enumerates the ways in which a left weight can fill a slot of the right model.

A search that could rearrange weights freely would make a wrong port look right. So a built-in layer
keeps its known layout, an embedding table is paired whole, and only a recurrent layer's gates are
reordered.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity._core.arrays import Array, view_of
from parity._core.conventions import STACKED_EXPERTS
from parity._core.program import LOOKUPS
from parity._models.model import InputAxis
from parity._pairing.arrangement import Arrangement, Regrouping, in_order
from parity._pairing.execution import Slot, Write
from parity._pairing.links import Link, Part, Region
from parity._pairing.weights import Weight

_MAX_PARTS = 16


class Fill(NamedTuple):
    """A link, and the elements of the right array that it writes."""

    weight: Weight
    link: Link
    view: Array
    groups: int = 1  # of whichever is a part

    @property
    def is_of_an_expert(self) -> bool:
        return self.weight.values.ndim == 3 or bool(STACKED_EXPERTS.search(self.weight.name))

    @property
    def write(self) -> Write:
        link = self.link._replace(addend=None)  # the addend is 0 in this run
        return Write(link.right_name, self.view, link.value({link.left_name: self.weight.values}))


Option = tuple[Fill, ...]


class Candidates:
    """The possible fills of one slot, given the elements that are already filled.

    Args:
        slot: The slot to fill.
        input_axis: The input axis of the slot's array, if that belongs to a built-in layer.
        assigned: The left weights that already fill part of that array.
    """

    def __init__(self, slot: Slot, input_axis: InputAxis, assigned: Collection[str]) -> None:
        self.slot, self._input_axis, self._assigned = slot, input_axis, assigned
        self._view = slot.views[-1].squeeze()

    def whole(self, weight: Weight) -> Iterator[Fill]:
        """Yield the whole weight in the slot, or in a larger view, as for a sliced position table."""
        if not weight.has_free(None):
            return
        for view in self.slot.views:
            if view.size == weight.values.size and np.isnan(view).all():
                yield from self._arranged(weight, None, view, view.shape)

    def parts(self, weight: Weight, groups: int = 1) -> Iterator[Fill]:
        """Yield a part of the weight in the whole slot, or the whole weight in a part of the slot."""
        return (fill._replace(groups=groups) for fill in self._parts(weight, groups))

    def _parts(self, weight: Weight, groups: int) -> Iterator[Fill]:
        is_lookup = self.slot.use in LOOKUPS and self._view.ndim < 3  # or else of experts
        if weight.is_table or is_lookup or not weight.free:
            return
        for stack in self.slot.views[:-1] if weight.values.ndim == 3 else ():
            if stack.ndim == 3 and len(stack) == len(weight.values) and np.isnan(stack).all():
                for part in _parts_of(weight, stack.size, groups):
                    yield from self._arranged(weight, part, stack, stack.shape)
        if weight.values.size < self._view.size and not weight.taken:
            yield from self._into_a_part(weight, groups)
        elif self._unknown.all() and (weight.gates or weight.name not in self._assigned):
            for part in _parts_of(weight, self._view.size, groups):
                shape = part.shape_in(weight.values.shape)
                if sum(size > 1 for size in shape) <= max(self._view.ndim, 1):  # no experts merge
                    yield from self._arranged(weight, part, self._view, self._view.shape)

    def by_head(self, weight: Weight) -> Iterator[Fill]:
        """Yield a fused QKV with the heads and the three roles in the other order, if the shape says so."""
        shape, axis = self._view.shape, weight.output_axis
        if not 0 < weight.values.ndim < len(shape) or (length := weight.values.shape[axis]) % 3:
            return
        for heads in {size for size in shape[:-1] if length // 3 % size == 0}:
            for sizes in {(3, heads), (heads, 3)}:
                regrouping = Regrouping(axis, sizes, length // 3 // heads)
                for fill in self.whole(weight):
                    arrangement = fill.link.arrangement._replace(regrouping=regrouping)
                    yield fill._replace(link=fill.link._replace(arrangement=arrangement))

    def stacks(self, first: Weight, weights: Mapping[str, Weight]) -> Iterator[Option]:
        """Yield `first` and the weights numbered after it, one in each matrix of the slot's stack."""
        if self._view.ndim != 3 or first.values.ndim != 2 or first.taken:
            return
        rows = [
            Candidates(self.slot._replace(views=(self.slot.views[0], row)), None, self._assigned)
            for row in self._view
        ]
        for members in _numbered_from(first, len(rows), weights):
            if not any(member.taken for member in members):
                fills = [[*r.whole(w), *r.parts(w)] for r, w in zip(rows, members, strict=True)]
                yield from zip(*fills, strict=False)

    def gates(self, weight: Weight) -> Iterator[Option]:
        """Yield a recurrent weight's gates in the whole slot, in every order but the original."""
        count, shape = weight.gates, self._view.shape
        if (
            count < 2
            or weight.values.size != self._view.size
            or weight.taken
            or not self._unknown.all()
        ):
            return
        rows = len(weight.values) // count
        for axis, span in _spans(shape, self._view.size // count, 1):
            targets = [Part(axis, at * span, (at + 1) * span) for at in range(count)]
            for order in itertools.islice(itertools.permutations(range(count)), 1, None):
                gates = [Part(0, gate * rows, (gate + 1) * rows) for gate in order]
                yield from zip(
                    *(
                        self._arranged(weight, gate, target.of(self._view), target.shape_in(shape))
                        for gate, target in zip(gates, targets, strict=True)
                    ),
                    strict=True,
                )

    @cached_property
    def _unknown(self) -> Array:
        return np.asarray(np.isnan(self._view))

    def _into_a_part(self, weight: Weight, groups: int) -> Iterator[Fill]:
        """Yield the weight in the first free span along each axis."""
        shape = self._view.shape
        for axis, length in _spans(shape, weight.values.size, groups):
            others = tuple(other for other in range(len(shape)) if other != axis)
            free = np.asarray(self._unknown.all(others).reshape(groups, -1).all(0))
            start = int(free.argmax())
            if free[start : start + length].sum() == length:
                part = Part(axis, start, start + length, groups)
                yield from self._arranged(weight, None, part.of(self._view), part.shape_in(shape))

    def _arranged(
        self, weight: Weight, part: Part | None, view: Array, shape: tuple[int, ...]
    ) -> Iterator[Fill]:
        left_shape = part.shape_in(weight.values.shape) if part else weight.values.shape
        addend = weight.addend
        addend = addend if addend and (part is None or part.start < addend.rows) else None
        known = _known_order(weight.input_axis, self._input_axis, len(left_shape))
        targets = [(view, shape)]
        if known is None and view.shape == shape and 2 == len(left_shape) < len(shape) <= 4:
            moved = (np.moveaxis(view, axis, 0) for axis in range(1, len(shape) - 1))
            targets += [(x, x.shape) for x in moved]  # such as (heads, inputs, head width)
        whole = self.slot.views[0]
        for target, right_shape in targets:
            region = None if target is whole else Region.between(target, whole)
            if region and target.size == whole.size and region.is_contiguous:
                region, right_shape = None, whole.shape
            for axes, flipped in (
                [(known, False)] if known else _orders(left_shape, weight.input_axis)
            ):
                arrangement = weight.arranged(
                    Arrangement(left_shape, axes, right_shape, flipped), part
                )
                if arrangement.fits:
                    is_searched = not known and (arrangement.is_transposed or target is not view)
                    link = Link(weight.name, self.slot.name, arrangement, part, region, addend)
                    yield Fill(
                        weight,
                        link._replace(paired_by="execution", is_searched=is_searched),
                        target,
                    )


def stack_members(
    first: Weight, array: Array, weights: Mapping[str, Weight]
) -> Iterator[list[Weight]]:
    """Yield `first` and the weights numbered after it, if stacking them fills `array` exactly."""
    if array.ndim > first.values.ndim and array.size == len(array) * first.values.size:
        yield from _numbered_from(first, len(array), weights)


def _numbered_from(
    first: Weight, count: int, weights: Mapping[str, Weight]
) -> Iterator[list[Weight]]:
    """An expert's number comes after its layer's, and is tried first."""
    for number in reversed(list(re.finditer(r"\d+", first.name))):
        before, after = first.name[: number.start()], first.name[number.end() :]
        names = [f"{before}{int(number[0]) + index}{after}" for index in range(count)]
        if all(
            name in weights and weights[name].values.shape == first.values.shape for name in names
        ):
            yield [weights[name] for name in names]


def dummy_write(slot: Slot) -> Write:
    """Return arbitrary values for a slot that is all unknown, or else for its last element."""
    view = slot.views[-1]
    if not np.isnan(view).all():
        view = view_of(view, [slice(-1, None)] * view.ndim)
    return Write(
        slot.name, view, np.resize(np.random.default_rng(0).uniform(0.1, 1, 101), view.shape)
    )


def _spans(shape: tuple[int, ...], size: int, groups: int) -> Iterator[tuple[int, int]]:
    """Yield each axis along which a part can have `size` elements, and its length in each group."""
    for axis, length in enumerate(shape):
        span, rest = divmod(size * length, math.prod(shape) * groups)
        is_stack = axis == 0 and span == groups == 1 and len(shape) > 2
        fits = not (rest or length % groups) and 0 < span * groups < length
        if fits and (is_stack or span * groups * _MAX_PARTS >= length):
            yield axis, span


def _parts_of(weight: Weight, size: int, groups: int) -> Iterator[Part]:
    """Yield the free parts that split an axis evenly, lie at either end, or follow a paired part."""
    shape = weight.values.shape
    input_axis = {"first": 0, "last": 1}.get(weight.input_axis or "") if len(shape) == 2 else None
    stops = {part.stop for part in weight.taken if isinstance(part, Part)}
    is_within_a_row = len(shape) == 3 and size < math.prod(shape[1:])
    for row in [None, *range(shape[0] if is_within_a_row else 0)]:
        within = shape if row is None else shape[1:]
        for axis, span in _spans(within, size, groups):
            length = within[axis] // groups
            starts = {0, length - span, *stops, *range(0, length * (length % span == 0), span)}
            for start in sorted(starts) if axis != input_axis else ():
                part = Part(axis, start, start + span, groups, row)
                if part.stop <= length and weight.has_free(part):
                    yield part


def _known_order(left: InputAxis, right: InputAxis, ndim: int) -> tuple[int, ...] | None:
    if ndim < 2 or (left == right and left in ("first", "last")):
        return in_order(ndim) or None
    if (left, right) == ("last", "first"):
        return (*range(2, ndim), 1, 0)
    return (1, 0) if (left, right, ndim) == ("first", "last", 2) else None


def _orders(
    shape: tuple[int, ...], input_axis: InputAxis
) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Yield each permutation of the axes longer than 1, and whether to reverse the spatial axes."""
    nontrivial = [axis for axis, size in enumerate(shape) if size > 1]
    singleton = [axis for axis, size in enumerate(shape) if size <= 1]
    for order in itertools.permutations(nontrivial):
        yield (*order, *singleton), False
        if input_axis == "transposed":
            yield (*order, *singleton), True
