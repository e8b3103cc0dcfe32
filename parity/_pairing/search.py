"""Settles the right model's weights one use at a time, by the values that each choice leads to."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parity._core.arrays import Array, view_of
from parity._models.model import Model
from parity._pairing.candidates import Candidates, Fill
from parity._pairing.execution import Execution, Mark, Slot, Write
from parity._pairing.links import Link
from parity._pairing.reference import Weight

_NEAR, _FAR = 10, 32  # weights that are tried for a slot, by order of use
_BEHIND = 6  # and how far before the last one paired they may be
_SLOTS_TRIED = 16
# A dead end may take back this many choices, and make this many trials. Right ports need up to 3,200.
_DEPTH, _BUDGET = 16, 16_000

Option = tuple[Fill, ...]
T = TypeVar("T")


class _Choice(NamedTuple):
    taken: Option
    others: Iterator[Option]
    before: Mark


class Search:
    """Several weights may lead to values that the left model has, as q, k and v do. A wrong one of
    those ends in a use that nothing fits, and is taken back. If no choice gets further, the port
    has a fault there, and order and shape carry the pairing on.

    Args:
        named: The links that the names suggest, by the right array. They are tried first.
        groups: The sizes of axis that may count heads.
        own: Gives an array's values as the right model holds them.

    Attributes:
        kept: The right arrays whose own values are right, such as a fixed table.
        strays: Those that nothing fits.
        is_ambiguous: It stopped at a weight although all the values before it were found.
    """

    def __init__(
        self,
        execution: Execution,
        weights: list[Weight],
        right: Model,
        named: Mapping[str, Link],
        groups: list[int],
        own: Callable[[str], Array],
    ) -> None:
        self._execution, self._weights, self._right = execution, weights, right
        self._named, self._groups, self._own = named, groups, own
        self._by_name = {weight.name: weight for weight in weights}
        sizes = Counter(weight.values.size for weight in weights if weight.is_reached)
        self._homeless = sizes - execution.sizes_of_uses()  # only these are split by a guess
        self._held: dict[str, list[str]] = defaultdict(list)
        self._choices: list[_Choice] = []
        self._floor = 0  # the choices before it are final
        self._hopeless: dict[Any, int] = {}
        self._is_lost = False
        self.kept: list[str] = []
        self.strays: list[str] = []
        self.is_ambiguous = False

    @property
    def links(self) -> list[Link]:
        return [fill.link for choice in self._choices for fill in choice.taken]

    def run(self) -> None:
        while True:
            if self._settle(everywhere=not self._is_lost):
                self._is_lost = False
                continue
            first = next(iter(self._execution.waiting()), None)
            if first is None and self._execution.is_verified:
                break
            if first and self._keeps_its_own(first[1][0]):
                continue
            if not self._is_lost and self._backtrack():
                continue
            if first is None:
                break
            self.is_ambiguous |= not self._is_lost and self._execution.follows_found_values(
                first[0]
            )
            self._guess(first[1][0])
        for name, array in self._execution.arrays.items():
            while np.isnan(array).any():  # the input does not reach it
                self._guess(Slot(name, (array,)), is_reached=False)

    def _settle(self, *, everywhere: bool = False) -> bool:
        """A slot that shows nothing yet, such as a bias that comes before its product, can wait."""
        waiting = list(itertools.islice(self._execution.waiting(), 4 * _SLOTS_TRIED))
        slots = list({slot.key: slot for _, lacking in waiting for slot in lacking}.values())
        # Past a fault, only a branch that it has not reached can lead to found values.
        if not slots or (self._is_lost and not self._execution.follows_found_values(waiting[0][0])):
            return False
        ways = [self._alone(slots[0])]
        if not self._is_lost:
            ways += [self._together(slots), self._in_order(waiting[0][1])]
            ways += [self._alone(slot, may_skip=True) for slot in slots[1:_SLOTS_TRIED]]
        if everywhere and not self._is_lost:
            ways += [self._alone(slots[0], count=None), self._together(slots, _FAR)]
        return any(map(self._choose, ways))

    def _choose(self, options: Iterator[Option]) -> bool:
        if (option := next(options, None)) is not None:
            self._choices.append(_Choice(option, options, self._execution.mark()))
            self._note(option)
            self._execution.commit(fill.write for fill in option)
        return option is not None

    def _note(self, option: Option) -> None:
        for fill in option:
            fill.weight.taken.append(fill.link.part)
            self._held[fill.link.right_name].append(fill.weight.name)

    def _forget(self, option: Option) -> None:
        for fill in option:
            fill.weight.taken.pop()
            self._held[fill.link.right_name].pop()

    def _take_back(self) -> _Choice:
        choice = self._choices.pop()
        self._forget(choice.taken)
        self._execution.undo(choice.before)
        self._hopeless.clear()
        return choice

    def _backtrack(self) -> bool:
        """Whether other choices get further. If not, those that have found most values stand."""
        floor, found = max(self._floor, len(self._choices) - _DEPTH), self._execution.found
        best, most, limit = self._choices[floor:], found, self._execution.trials + _BUDGET

        def size() -> int:
            return sum(fill.link.size for choice in self._choices[floor:] for fill in choice.taken)

        filled = size()
        while len(self._choices) > floor and self._execution.trials < limit:
            if not self._choose(self._take_back().others):
                continue
            while True:
                if self._execution.is_verified or (
                    size() > filled and self._execution.found > found
                ):
                    return True
                if not self._settle():
                    break
            if self._execution.found > most and size() == filled:
                best, most = self._choices[floor:], self._execution.found
        while len(self._choices) > floor:
            self._take_back()
        for choice in best:
            self._choose(iter([choice.taken]))
        self._floor = len(self._choices)
        return False

    def _alone(
        self, slot: Slot, count: int | None = _NEAR, *, may_skip: bool = False
    ) -> Iterator[Option]:
        """The fills that lead to found values: the named one, the usual ones, then rarer ones."""
        offer = self._candidates(slot)
        if not self._shows_anything(slot, may_skip=may_skip):
            return
        named = self._named_fills(slot)
        yield from self._confirmed([(fill,) for fill in named])
        links = [fill.link[:5] for fill in named]

        def unnamed(fills: list[Fill]) -> list[Option]:
            return [(fill,) for fill in fills if fill.link[:5] not in links]

        # Whole ones first: any layer's weight leads to found values in a part of its neighbour's.
        # Those that look right by chance must wait: any key bias does past the softmax, and a fused
        # QKV does as the first of three stacked layers.
        wholes, spanning, later = list[Option](), list[Option](), list[Option]()
        for option in unnamed(self._near(offer.whole, count)):
            is_spanning = self._execution.spans_later_uses(slot, option[0].view)
            (spanning if is_spanning else wholes).append(option)
        yield from self._confirmed(wholes + self._near(offer.gates, count), later)
        yield from self._confirmed(unnamed(self._near(offer.parts, count)), later)
        yield from self._confirmed(spanning)
        yield from later
        for groups in self._groups if count else ():
            fills = self._near(lambda w, groups=groups: offer.parts(w, groups), 3)  # type: ignore[misc]
            yield from self._confirmed([(fill,) for fill in fills])

    def _shows_anything(self, slot: Slot, *, may_skip: bool) -> bool:
        """Whether any value follows from the slot; with `may_skip`, any more than last time."""
        tried = self._execution.trial([_filler(slot)]).tried
        is_new = not may_skip or self._hopeless.get(slot.key) != tried
        self._hopeless[slot.key] = tried
        return tried > 0 and is_new

    def _together(self, slots: list[Slot], count: int = _NEAR // 2) -> Iterator[Option]:
        """Two weights that show only together, as a variance and a scale do."""
        blockers = self._execution.trial([_filler(slots[0])]).blockers
        others = {
            slot.key: slot for slot in (*blockers[:1], *slots[1:2]) if slot.key != slots[0].key
        }
        for other in others.values():
            if self._execution.trial([_filler(slots[0]), _filler(other)]).tried:
                firsts, seconds = (
                    self._named_fills(slot) + self._near(self._candidates(slot).whole, count)
                    for slot in (slots[0], other)
                )
                pairs = itertools.product(firsts, seconds)
                yield from self._confirmed(
                    [(a, b) for a, b in pairs if a.weight is not b.weight and a.view is not b.view]
                )

    def _in_order(self, slots: list[Slot]) -> Iterator[Option]:
        """All the weights of a fused operator at once."""
        fills: list[Fill] = []
        for slot in slots[2:] + slots[:2] if len(slots) > 2 else ():  # a norm's statistics first
            fills += (guess := self._guesses(slot)[:1])
            self._note(tuple(guess))
        self._forget(tuple(fills))
        yield from self._confirmed([tuple(fills)] if fills else [])

    def _confirmed(
        self, options: list[Option], later: list[Option] | None = None
    ) -> Iterator[Option]:
        """The one that leads to most found values first. Gates have too many runners-up to try.

        Those whose first value is not found go to `later`, if that is given.
        """
        outcomes = [self._execution.trial(fill.write for fill in one) for one in options]
        ranked = sorted(zip(outcomes, options, strict=True), key=lambda pair: -pair[0].found)
        for outcome, option in ranked:
            if not outcome.found or (option[0].weight.gates and outcome.found < ranked[0][0].found):
                continue
            if later is None or outcome.is_direct or option[0].weight.gates:
                yield option
            else:
                later.append(option)

    def _near(self, fills_of: Callable[[Weight], Iterable[T]], count: int | None) -> list[T]:
        last = self._choices[-1].taken[-1].weight.rank if self._choices else 0
        start = max(last - _BEHIND, 0)
        weights = (*self._weights[start:], *reversed(self._weights[:start]))
        offers = filter(None, (list(fills_of(w)) for w in weights if w.is_tied or w.free))
        return [fill for offer in itertools.islice(offers, count) for fill in offer]

    def _candidates(self, slot: Slot) -> Candidates:
        return Candidates(slot, self._right.input_axis(slot.name), set(self._held[slot.name]))

    def _named_fills(self, slot: Slot) -> list[Fill]:
        link = self._named.get(slot.name)
        if link is None or self._held[slot.name] or not link.arrangement.fits:
            return []
        weight = self._by_name.get(link.left_name)
        return [Fill(weight, link, slot.views[0])] if weight and weight.has_free(link.part) else []

    def _keeps_its_own(self, slot: Slot) -> bool:
        write = Write(slot.name, slot.views[0], self._own(slot.name))
        is_blank = write.values.min() == write.values.max()  # zeros or ones would change nothing
        if is_blank or self._held[slot.name] or not self._execution.trial([write]).found:
            return False
        self._execution.commit([write])
        self.kept.append(slot.name)
        self._floor = len(self._choices)
        return True

    def _guess(self, slot: Slot, *, is_reached: bool = True) -> None:
        fills = self._guesses(slot, is_reached=is_reached)[:1]
        found = self._execution.found
        if fills:
            self._choose(
                iter([(fills[0]._replace(link=fills[0].link._replace(paired_by="order")),)])
            )
        else:
            self.strays.append(slot.name)
            whole = slot.views[0]
            self._execution.commit([Write(slot.name, whole, np.where(np.isnan(whole), 0.5, whole))])
        self._floor, self._is_lost = len(self._choices), self._execution.found == found

    def _guesses(self, slot: Slot, *, is_reached: bool = True) -> list[Fill]:
        """By name, or else from the next weight that fits; laid out as the last matrix was."""
        offer, used = self._candidates(slot), slot.views[-1]

        def plausible(weight: Weight) -> list[Fill]:
            if not (weight.free and (weight.is_reached or not is_reached)):
                return []
            lengths = sorted(weight.values.squeeze().shape)
            whole = [
                fill
                for fill in offer.whole(weight)
                if fill.view.size == used.size or sorted(fill.view.squeeze().shape) == lengths
            ]
            if not is_reached and used.size == self._execution.arrays[slot.name].size:
                return whole
            # A bias may be held by head, and the biases of q, k and v in one array.
            is_bias = slot.use == "add" and len(lengths) < 2
            if not (is_bias or (len(lengths) > 1) == (used.squeeze().ndim > 1)):
                return []
            may_split = weight.gates or self._homeless[weight.values.size]
            return whole or list(offer.parts(weight) if may_split else ())

        named = self._named.get(slot.name)
        fills = self._named_fills(slot)
        if named and named.part is None and named.left_name in self._by_name:
            fills += plausible(self._by_name[named.left_name])
        array, held = self._execution.arrays[slot.name], self._held[slot.name]
        if held and (kin := _stack_from(self._by_name[held[0]], array, self._by_name)):
            fills = fills or self._near(lambda w: plausible(w) if w in kin else [], 1)
        elif not held and used.size == array.size:  # as a stack of experts is
            fills = fills or self._near(
                lambda w: plausible(w) if _stack_from(w, array, self._by_name) else [], 1
            )
        fills = fills or self._near(plausible, 1)
        earlier = (fill.link for choice in reversed(self._choices) for fill in choice.taken)
        habit = next((link for link in earlier if link.is_searched or _is_plain_matrix(link)), None)
        if habit is None or self._right.input_axis(slot.name):
            return fills
        return sorted(fills, key=lambda fill: fill.link.arrangement.axes != habit.arrangement.axes)


def _stack_from(first: Weight, array: Array, weights: Mapping[str, Weight]) -> list[Weight]:
    """The weights whose names count on from the first's in one number, if they just fill `array`."""
    if array.ndim <= first.values.ndim or array.size != len(array) * first.values.size:
        return []
    for number in re.finditer(r"\d+", first.name):
        before, after = first.name[: number.start()], first.name[number.end() :]
        names = [f"{before}{int(number[0]) + index}{after}" for index in range(len(array))]
        if all(name in weights for name in names):
            return [weights[name] for name in names]
    return []


def _is_plain_matrix(link: Link) -> bool:
    return len(link.arrangement.left_shape) == 2 and link.paired_by != "order"


def _filler(slot: Slot) -> Write:
    """Any numbers, for the slot's elements if none is known yet, and else for its last one."""
    view = slot.views[-1]
    if not np.isnan(view).all():
        view = view_of(view, [slice(-1, None)] * view.ndim)
    return Write(
        slot.name, view, np.resize(np.random.default_rng(0).uniform(0.1, 1, 101), view.shape)
    )
