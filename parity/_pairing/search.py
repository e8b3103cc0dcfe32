"""Assigns the right model's weights one use at a time, by backtracking on the values that match."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parity._core.arrays import Array
from parity._models.model import Model
from parity._pairing.candidates import Candidates, Fill, dummy_write, stack_members
from parity._pairing.execution import Execution, Mark, Slot, Write
from parity._pairing.links import Link
from parity._pairing.reference import Weight

# How many weights are tried for a slot, in order of use: first about one attention layer's, since a port
# reorders weights within a layer, and then two or three blocks'.
_NEAR, _FAR = 10, 32
_BEHIND = (
    6  # they start this far before the last one paired, to take in a skipped q, k and v with biases
)
_SLOTS_TRIED = 16  # the waiting slots that are looked at, which are a block's worth
# The choices that one dead end may undo: those of one block or, if names pair all, of one attention.
_MAX_DEPTH, _NEAR_DEPTH = 16, 6
_MAX_TRIALS = 16_000  # the trials that it may make; correct ports have needed up to 3,200

Option = tuple[Fill, ...]
T = TypeVar("T")


class _Choice(NamedTuple):
    taken: Option
    others: Iterator[Option]
    before: Mark


class Search:
    """A backtracking search for the links.

    Several weights may lead to matching values, as q, k and v do. A wrong choice among them ends at
    a use that nothing fits, and is undone. If no choice gets further, the port has a fault there,
    and the remaining weights are paired by order and shape.

    Args:
        named: The links that the names suggest, by right array. They are tried first.
        groups: The axis sizes that may be numbers of heads.
        port_values: Returns an array's values as the right model holds them.

    Attributes:
        kept: The right arrays whose own values match, such as a fixed table.
        unpaired: The right arrays that nothing fits.
        is_ambiguous: Whether it failed at a weight although all earlier values matched.
    """

    def __init__(
        self,
        execution: Execution,
        weights: list[Weight],
        right: Model,
        named: Mapping[str, Link],
        groups: list[int],
        port_values: Callable[[str], Array],
    ) -> None:
        self._execution, self._weights, self._right = execution, weights, right
        self._named, self._groups, self._port_values = named, groups, port_values
        self._by_name = {weight.name: weight for weight in weights}
        sizes = Counter(weight.values.size for weight in weights if weight.is_reached)
        self._unmatched_sizes = sizes - execution.sizes_of_uses()  # a guess may split only these
        self._assigned: dict[str, list[str]] = defaultdict(list)
        self._choices: list[_Choice] = []
        self._final = 0  # earlier choices are final
        self._last_tried: dict[Any, int] = {}
        self._has_diverged = False
        self.kept: list[str] = []
        self.unpaired: list[str] = []
        self.is_ambiguous = False

    @property
    def links(self) -> list[Link]:
        return [fill.link for choice in self._choices for fill in choice.taken]

    def run(self, *, trusts_names: bool) -> None:
        """With `trusts_names`, only the weights just before a mismatch are in doubt, and none after it."""
        while True:
            if self._extend(everywhere=not (self._has_diverged or trusts_names)):
                self._has_diverged = False
                continue
            first = next(iter(self._execution.waiting()), None)
            if first is None and self._execution.is_verified:
                break
            if first and self._keep_port_values(first[1][0]):
                continue
            if not self._has_diverged and self._backtrack(
                _NEAR_DEPTH if trusts_names else _MAX_DEPTH
            ):
                continue
            if trusts_names:
                return
            if first is None:
                break
            if not self._has_diverged and self._execution.follows_matches(first[0]):
                self.is_ambiguous = True
            self._guess(first[1][0])
        for name, array in self._execution.arrays.items():
            while np.isnan(array).any():  # the input does not reach it
                self._guess(Slot(name, (array,)), is_reached=False)

    def _extend(self, *, everywhere: bool = False) -> bool:
        """Fill one waiting slot. One with no visible effect yet, such as an early bias, is skipped."""
        waiting = list(itertools.islice(self._execution.waiting(), 4 * _SLOTS_TRIED))
        slots = list({slot.key: slot for _, missing in waiting for slot in missing}.values())
        # Past a fault, only a branch that it does not affect can lead to matching values.
        if not slots or (self._has_diverged and not self._execution.follows_matches(waiting[0][0])):
            return False
        strategies = [self._single_fills(slots[0])]
        if not self._has_diverged:
            strategies += [self._joint_fills(slots), self._fused_fills(waiting[0][1])]
            strategies += [
                self._single_fills(slot, may_skip=True) for slot in slots[1:_SLOTS_TRIED]
            ]
        if everywhere and not self._has_diverged:
            strategies += [self._single_fills(slots[0], count=None), self._joint_fills(slots, _FAR)]
        return any(map(self._choose, strategies))

    def _choose(self, options: Iterator[Option]) -> bool:
        if (option := next(options, None)) is not None:
            self._choices.append(_Choice(option, options, self._execution.mark()))
            self._record(option)
            self._execution.commit(fill.write for fill in option)
        return option is not None

    def _record(self, option: Option) -> None:
        for fill in option:
            fill.weight.taken.append(fill.link.part)
            self._assigned[fill.link.right_name].append(fill.weight.name)

    def _forget(self, option: Option) -> None:
        for fill in option:
            fill.weight.taken.pop()
            self._assigned[fill.link.right_name].pop()

    def _undo(self) -> _Choice:
        choice = self._choices.pop()
        self._forget(choice.taken)
        self._execution.undo(choice.before)
        self._last_tried.clear()
        return choice

    def _backtrack(self, depth: int) -> bool:
        """Return whether other choices get further. If not, keep those with the most matches."""
        final, matched = max(self._final, len(self._choices) - depth), self._execution.matched
        best, most, limit = self._choices[final:], matched, self._execution.trials + _MAX_TRIALS

        def size() -> int:
            return sum(fill.link.size for choice in self._choices[final:] for fill in choice.taken)

        filled = size()
        while len(self._choices) > final and self._execution.trials < limit:
            if not self._choose(self._undo().others):
                continue
            while True:
                if self._execution.is_verified or (
                    size() > filled and self._execution.matched > matched
                ):
                    return True
                if not self._extend():
                    break
            if self._execution.matched > most and size() == filled:
                best, most = self._choices[final:], self._execution.matched
        while len(self._choices) > final:
            self._undo()
        for choice in best:
            self._choose(iter([choice.taken]))
        self._final = len(self._choices)
        return False

    def _single_fills(
        self, slot: Slot, count: int | None = _NEAR, *, may_skip: bool = False
    ) -> Iterator[Option]:
        """Yield the fills that lead to matches: the named one, the usual ones, then rarer ones."""
        candidates = self._candidates(slot)
        if not self._has_effect(slot, may_skip=may_skip):
            return
        named = self._named_fills(slot)
        yield from self._confirmed([(fill,) for fill in named])
        placements = [fill.link.placement for fill in named]

        def unnamed(fills: list[Fill]) -> list[Option]:
            return [(fill,) for fill in fills if fill.link.placement not in placements]

        # Whole weights come first, since any layer's weight also matches in a part of its
        # neighbour's. Chance matches come last: any key bias matches after the softmax, and a fused
        # QKV matches as the first of three stacked layers.
        wholes, spanning, later = list[Option](), list[Option](), list[Option]()
        for option in unnamed(self._from_nearby(candidates.whole, count)):
            is_spanning = self._execution.spans_later_uses(slot, option[0].view)
            (spanning if is_spanning else wholes).append(option)
        yield from self._confirmed(wholes + self._from_nearby(candidates.gates, count), later)
        yield from self._confirmed(unnamed(self._from_nearby(candidates.parts, count)), later)
        yield from self._confirmed(spanning)
        yield from later
        if not count:
            return
        for groups in self._groups:
            fills = self._from_nearby(lambda w, groups=groups: candidates.parts(w, groups), 3)  # type: ignore[misc]
            yield from self._confirmed([(fill,) for fill in fills])

    def _has_effect(self, slot: Slot, *, may_skip: bool) -> bool:
        """Return whether filling the slot leads to values that can be compared.

        With `may_skip`, a slot is passed over if it leads to as many as when it was last tried in vain.
        """
        tried = self._execution.trial([dummy_write(slot)]).tried
        is_new = not may_skip or self._last_tried.get(slot.key) != tried
        self._last_tried[slot.key] = tried
        return tried > 0 and is_new

    def _joint_fills(self, slots: list[Slot], count: int = _NEAR // 2) -> Iterator[Option]:
        """Yield pairs of weights that match only together, as a variance and a scale do."""
        blockers = self._execution.trial([dummy_write(slots[0])]).blockers
        others = {
            slot.key: slot for slot in (*blockers[:1], *slots[1:2]) if slot.key != slots[0].key
        }
        for other in others.values():
            if self._execution.trial([dummy_write(slots[0]), dummy_write(other)]).tried:
                firsts, seconds = (
                    self._named_fills(slot) + self._from_nearby(self._candidates(slot).whole, count)
                    for slot in (slots[0], other)
                )
                pairs = itertools.product(firsts, seconds)
                yield from self._confirmed(
                    [(a, b) for a, b in pairs if a.weight is not b.weight and a.view is not b.view]
                )

    def _fused_fills(self, slots: list[Slot]) -> Iterator[Option]:
        """Yield one guess for all the weights of a fused operator at once."""
        if len(slots) <= 2:
            return
        fills: list[Fill] = []
        for slot in slots[2:] + slots[:2]:  # a norm's statistics come first
            fills += (guess := self._guesses(slot)[:1])
            self._record(tuple(guess))
        self._forget(tuple(fills))
        yield from self._confirmed([tuple(fills)] if fills else [])

    def _confirmed(
        self, options: list[Option], later: list[Option] | None = None
    ) -> Iterator[Option]:
        """Yield the options that match, best first. For gates, which have too many, only the best.

        An option whose first value does not match is appended to `later` instead, if that is given.
        """
        outcomes = [self._execution.trial(fill.write for fill in option) for option in options]
        ranked = sorted(zip(outcomes, options, strict=True), key=lambda pair: -pair[0].matched)
        for outcome, option in ranked:
            if not outcome.matched or (
                option[0].weight.gates and outcome.matched < ranked[0][0].matched
            ):
                continue
            if later is None or outcome.is_direct or option[0].weight.gates:
                yield option
            else:
                later.append(option)

    def _from_nearby(self, fills_of: Callable[[Weight], Iterable[T]], count: int | None) -> list[T]:
        last = self._choices[-1].taken[-1].weight.rank if self._choices else 0
        start = max(last - _BEHIND, 0)
        weights = (*self._weights[start:], *reversed(self._weights[:start]))
        fills_by_weight = filter(None, (list(fills_of(w)) for w in weights if w.is_tied or w.free))
        return [
            fill for candidates in itertools.islice(fills_by_weight, count) for fill in candidates
        ]

    def _candidates(self, slot: Slot) -> Candidates:
        return Candidates(slot, self._right.input_axis(slot.name), set(self._assigned[slot.name]))

    def _named_fills(self, slot: Slot) -> list[Fill]:
        link = self._named.get(slot.name)
        if link is None or self._assigned[slot.name] or not link.arrangement.fits:
            return []
        weight = self._by_name.get(link.left_name)
        return [Fill(weight, link, slot.views[0])] if weight and weight.has_free(link.part) else []

    def _keep_port_values(self, slot: Slot) -> bool:
        write = Write(slot.name, slot.views[0], self._port_values(slot.name))
        is_constant = write.values.min() == write.values.max()  # zeros or ones would change nothing
        if is_constant or self._assigned[slot.name] or not self._execution.trial([write]).matched:
            return False
        self._execution.commit([write])
        self.kept.append(slot.name)
        self._final = len(self._choices)
        return True

    def _guess(self, slot: Slot, *, is_reached: bool = True) -> None:
        fills = self._guesses(slot, is_reached=is_reached)[:1]
        matched = self._execution.matched
        if fills:
            fill = fills[0]._replace(link=fills[0].link._replace(paired_by="order"))
            self._choose(iter([(fill,)]))
        else:
            self.unpaired.append(slot.name)
            whole = slot.views[0]
            self._execution.commit([Write(slot.name, whole, np.where(np.isnan(whole), 0.5, whole))])
        self._final, self._has_diverged = len(self._choices), self._execution.matched == matched

    def _guesses(self, slot: Slot, *, is_reached: bool = True) -> list[Fill]:
        """Return fills by name, or else from the next weight that fits, in the last matrix's layout."""
        candidates, used = self._candidates(slot), slot.views[-1]

        def plausible(weight: Weight) -> list[Fill]:
            if not (weight.free and (weight.is_reached or not is_reached)):
                return []
            lengths = sorted(weight.values.squeeze().shape)
            whole = [
                fill
                for fill in candidates.whole(weight)
                if fill.view.size == used.size or sorted(fill.view.squeeze().shape) == lengths
            ]
            if not is_reached and used.size == self._execution.arrays[slot.name].size:
                return whole
            # A bias may be stored per head, and the biases of q, k and v in one array.
            is_bias = slot.use == "add" and len(lengths) < 2
            if not (is_bias or (len(lengths) > 1) == (used.squeeze().ndim > 1)):
                return []
            may_split = weight.gates or self._unmatched_sizes[weight.values.size]
            return whole or list(candidates.parts(weight) if may_split else ())

        named = self._named.get(slot.name)
        fills = self._named_fills(slot)
        if named and named.part is None and named.left_name in self._by_name:
            fills += plausible(self._by_name[named.left_name])
        array, assigned = self._execution.arrays[slot.name], self._assigned[slot.name]
        if assigned and (
            members := stack_members(self._by_name[assigned[0]], array, self._by_name)
        ):
            fills = fills or self._from_nearby(lambda w: plausible(w) if w in members else [], 1)
        elif not assigned and used.size == array.size:  # as a stack of experts is
            fills = fills or self._from_nearby(
                lambda w: plausible(w) if stack_members(w, array, self._by_name) else [], 1
            )
        fills = fills or self._from_nearby(plausible, 1)
        earlier = (fill.link for choice in reversed(self._choices) for fill in choice.taken)
        previous = next(
            (link for link in earlier if link.is_searched or _is_plain_matrix(link)), None
        )
        if previous is None or self._right.input_axis(slot.name):
            return fills
        return sorted(
            fills, key=lambda fill: fill.link.arrangement.axes != previous.arrangement.axes
        )


def _is_plain_matrix(link: Link) -> bool:
    return len(link.arrangement.left_shape) == 2 and link.paired_by != "order"
