"""The ways to fill the slots that a partial run waits for, likeliest first, that trials bear out."""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from parity._core.conventions import STACKED_EXPERTS
from parity._models.model import Model
from parity._models.names import join, parent_name
from parity._pairing.arrangement import Arrangement, in_order
from parity._pairing.candidates import Candidates, Fill, Option, dummy_write, stack_members
from parity._pairing.execution import Execution, Slot, Trial
from parity._pairing.links import Link, Part
from parity._pairing.weights import Weight

_MAX_JOINT = 4  # a batch norm's arrays, which may have no visible effect until all are filled
_NO_SOURCE = ""  # the left name in the link of an array that has no effect

T = TypeVar("T")


class Options:
    """Proposes fills, and keeps count of those that are taken.

    Args:
        named: The links that the names suggest, by right array. They are tried first.
        groups: The axis sizes that may be numbers of heads.

    Attributes:
        window: The weights to try: those of the current block and the next.
        taken: The options that are in effect, in order.
    """

    def __init__(
        self,
        execution: Execution,
        weights: Sequence[Weight],
        right: Model,
        named: Mapping[str, Link],
        groups: Sequence[int],
    ) -> None:
        self._execution, self._right, self._named, self._groups = execution, right, named, groups
        self._by_name = {weight.name: weight for weight in weights}
        sizes = Counter(weight.values.size for weight in weights if weight.is_reached)
        self._unmatched_sizes = sizes - execution.sizes_of_uses()  # a guess may split only these
        self._assigned: dict[str, list[str]] = defaultdict(list)
        self._successors: dict[Any, Any] = {}
        self._misses: dict[Any, set[Any]] = defaultdict(set)  # by slot and data
        self._promising: set[Weight] = set()  # those that have led to a match
        self.window = weights
        self.taken: list[Option] = []

    def take(self, option: Option) -> None:
        self.taken.append(option)
        for fill in option:
            fill.weight.taken.append(fill.link.part)
            self._assigned[fill.link.right_name].append(fill.weight.name)

    def drop(self) -> None:
        for fill in self.taken.pop():
            fill.weight.taken.pop()
            self._assigned[fill.link.right_name].pop()

    def is_untouched(self, name: str) -> bool:
        return not self._assigned[name]

    def learn(self, start: int) -> None:
        """Remember which kind of fill followed which, since one layer's layout holds for all."""
        kinds = map(kind_of, self.taken[max(start - 1, 0) :])
        self._successors.update(itertools.pairwise(kinds))

    def single(self, slot: Slot) -> Iterator[Option]:
        """Yield the fills that lead to matches: the expected ones, the usual ones, then rarer ones."""
        dummy = self._execution.trial([dummy_write(slot)])
        if not dummy.tried:
            return
        data = list(map(self._execution.value, self._execution.data_for(slot)))
        # Backtracking comes back to the same data, and only a blocked trial may go further then.
        misses = self._misses[slot.key, dummy.tried, *(x.flat[:16].tobytes() for x in data)]
        seen, later = set[Any](), list[Option]()
        for options in self._stages(slot):
            keyed = {tuple(fill.link.placement for fill in option): option for option in options}
            fresh = {key: x for key, x in keyed.items() if key not in seen and key not in misses}
            seen.update(fresh)
            outcomes = self._tried(fresh.values())
            misses.update(
                key
                for key, (x, _) in zip(fresh, outcomes, strict=True)
                if not (x.matched or x.blockers)
            )
            is_pinned = False
            for outcome, option in self._ranked(outcomes):
                if outcome.is_direct or option[0].weight.gates:
                    is_pinned |= option[0].weight.values.ndim == 1 and not option[0].weight.gates
                    yield option
                else:  # perhaps by chance: any key bias matches after the softmax
                    later.append(option)
            if is_pinned:  # no other vector gives the same numbers
                return
            if later and not dummy.matched:
                yield from later
                later.clear()
        if dummy.matched and is_bias(slot):  # any values would do
            yield self._without_source(slot)
        yield from later

    def _stages(self, slot: Slot) -> Iterator[list[Option]]:
        """Whole weights come first, since a layer's weight also matches in a part of its neighbour's."""
        candidates = self._candidates(slot)
        yield _each(self._named_fills(slot))
        yield self._expected(slot)
        yield self._bias_of_the_last(candidates)
        # A fused QKV matches as the first of three stacked layers, so that is left until later.
        wholes, spanning = list[Option](), list[Option]()
        for option in _each(self._from_window(candidates.whole)):
            is_spanning = self._execution.spans_later_uses(slot, option[0].view)
            (spanning if is_spanning else wholes).append(option)
        stacks = self._from_window(lambda weight: candidates.stacks(weight, self._by_name))
        yield stacks + wholes + self._from_window(candidates.gates)
        yield _each(filter(self._leaves_room(slot), self._from_window(candidates.parts)))
        yield spanning
        for fills in self._grouped(candidates):
            yield _each(filter(self._leaves_room(slot), fills))

    def _bias_of_the_last(self, candidates: Candidates) -> list[Option]:
        last = self.taken[-1][0] if self.taken else None
        if last is None or last.weight.values.ndim < 2:
            return []
        bias = self._by_name.get(join(parent_name(last.weight.name), "bias"))
        return (
            _each([*candidates.whole(bias), *candidates.parts(bias, last.groups)]) if bias else []
        )

    def _leaves_room(self, slot: Slot) -> Callable[[Fill], bool]:
        """A test of whether other whole weights could fill what a fill leaves of the slot."""
        view = slot.views[-1]
        unknown = int(np.isnan(view).sum())
        free = [w for w in self.window if not w.taken and w.values.size < unknown]

        @functools.cache
        def sums(without: Weight) -> int:
            reachable = 1  # a bit for each sum, in units of the common divisor
            for weight in free:
                if weight is not without and weight.values.ndim == without.values.ndim:
                    reachable |= reachable << weight.values.size // unit
            return reachable

        unit = math.gcd(unknown, *(weight.values.size for weight in free))
        return lambda fill: (
            (rest := unknown - fill.link.size) <= 0
            or fill.weight.values.ndim < 2
            or bool(sums(fill.weight) >> rest // unit & 1)
        )

    def _grouped(self, candidates: Candidates) -> Iterator[list[Fill]]:
        """The same columns in another order: of a matrix that has matched, or a bias as its matrix was."""
        yield self._from_window(candidates.by_head)
        used = {fill.groups for option in self.taken[-_MAX_JOINT:] for fill in option}
        for groups in self._groups:
            yield [
                fill
                for weight in self.window
                if (weight in self._promising if weight.values.ndim > 1 else groups in used)
                for fill in candidates.parts(weight, groups)
            ]

    def joint(self, slots: Sequence[Slot]) -> Iterator[Option]:
        """Yield whole weights that match only together, as a variance and a scale do."""
        pending, seen = [[slots[0]]], set[Any]()
        # A slot that has an effect alone would give matches whatever the first one held.
        silent = [
            x for x in slots[1:_MAX_JOINT] if not self._execution.trial([dummy_write(x)]).tried
        ]
        for chosen in pending:
            trial = self._execution.trial(map(dummy_write, chosen))
            if len(chosen) > 1 and trial.tried:
                yield from (x for _, x in self._ranked(self._tried(self._combinations(chosen))))
            keys = {slot.key for slot in chosen}
            for others in trial.blockers, silent if len(chosen) == 1 or not trial.blockers else ():
                other = next((slot for slot in others if slot.key not in keys), None)
                if other is None or (group := frozenset(keys | {other.key})) in seen:
                    continue
                seen.add(group)
                are_vectors = all(slot.views[-1].squeeze().ndim < 2 for slot in (*chosen, other))
                if len(group) <= (_MAX_JOINT if are_vectors else 2):
                    pending.append([*chosen, other])

    def _combinations(self, slots: list[Slot]) -> Iterator[Option]:
        """Of the next few weights, or of any one layer's."""
        fills = [self._named_fills(x) + self._from_window(self._candidates(x).whole) for x in slots]
        nearest = list(dict.fromkeys(fill.weight for found in fills for fill in found))
        layers = dict.fromkeys(parent_name(weight.name) for weight in nearest)
        groups = [[w for w in nearest if parent_name(w.name) == layer] for layer in layers]
        firsts = [list(dict.fromkeys(x.weight for x in found))[: _MAX_JOINT + 1] for found in fills]
        for allowed in firsts, *([x] * len(slots) for x in groups if len(x) <= _MAX_JOINT):
            pools = ([x for x in f if x.weight in ws] for f, ws in zip(fills, allowed, strict=True))
            yield from filter(_are_distinct, itertools.product(*pools))

    def fits_otherwise(self, slot: Slot) -> bool:
        """Whether a weight would match if the slot's built-in layer did not fix its layout."""
        fills = self._from_window(Candidates(slot, None, ()).whole)
        return any(outcome.matched for outcome, _ in self._tried(_each(fills)))

    def guess(self, slot: Slot, *, is_reached: bool = True) -> Option | None:
        """A fill by name, or as in the layer before, or from the next weight that fits."""
        candidates, used = self._candidates(slot), slot.views[-1]

        def plausible(weight: Weight) -> list[Fill]:
            if weight.is_spare or not (weight.free and (weight.is_reached or not is_reached)):
                return []
            lengths = sorted(weight.values.squeeze().shape)
            whole = [
                fill
                for fill in candidates.whole(weight)
                if fill.view.size == used.size or sorted(fill.view.squeeze().shape) == lengths
            ]
            may_split = weight.gates or self._unmatched_sizes[weight.values.size]
            if not is_reached and (whole or not (weight.taken or self._assigned[slot.name])):
                return whole
            # A bias may be stored per head, and the biases of q, k and v in one array.
            is_added = slot.use == "add" and len(lengths) < 2
            if is_reached and not (is_added or (len(lengths) > 1) == (used.squeeze().ndim > 1)):
                return []
            return whole or list(candidates.parts(weight) if may_split or weight.taken else ())

        def stacks(weight: Weight) -> Iterator[Option]:
            return candidates.stacks(weight, self._by_name)

        named, assigned = self._named.get(slot.name), self._assigned[slot.name]
        fills = self._named_fills(slot)
        if named and named.part is None and named.left_name in self._by_name:
            fills += plausible(self._by_name[named.left_name])
        if not fills and (expected := self._expected(slot)):
            return expected[0]
        first = self._by_name.get(assigned[0]) if assigned else None
        for members in stack_members(first, slot.views[0], self._by_name) if first else ():
            fills = fills or next(filter(None, map(plausible, members)), [])
        window = self.window
        if is_reached and used.squeeze().ndim < 2:  # a vector lies before the next matrix
            last = max((x.weight.position for option in self.taken[-3:] for x in option), default=0)
            later = (w for w in window if w.position >= last and not (w.taken or w.is_spare))
            stop = next((w for w in later if w.values.squeeze().ndim > 1), None)
            self.window = [w for w in window if stop is None or w.position <= stop.position]
        else:  # a window may end within a layer of experts
            self.window = list(dict.fromkeys([*window, *self._by_name.values()]))
        options = _each(fills) or self._from_window(lambda w: _each(plausible(w)) or stacks(w), 1)
        self.window = window
        earlier = (fill.link for option in reversed(self.taken) for fill in option)
        previous = next((k for k in earlier if k.is_searched or _is_plain_matrix(k)), None)
        if previous and not self._right.input_axis(slot.name):
            options.sort(key=lambda x: x[0].link.arrangement.axes != previous.arrangement.axes)
        return next(iter(options), None)

    def _expected(self, slot: Slot) -> list[Option]:
        kind = self._successors.get(kind_of(self.taken[-1])) if self.taken else None
        weights = (w for w in self.window if kind and w.free and _unnumbered(w.name) == kind[0])
        candidates = self._candidates(slot)
        for weight in weights:
            assert kind is not None
            parts = candidates.parts(weight, kind[1])
            options = [*_each([*candidates.whole(weight), *parts, *candidates.by_head(weight)])]
            options += candidates.stacks(weight, self._by_name)
            if found := [option for option in options if kind_of(option) == kind]:
                return found[:1]
        return []

    def _tried(self, options: Iterable[Option]) -> list[tuple[Trial, Option]]:
        return [(self._execution.trial(fill.write for fill in x), x) for x in options]

    def _ranked(self, outcomes: list[tuple[Trial, Option]]) -> list[tuple[Trial, Option]]:
        """The options that match, best first. For gates, which have too many, only the best."""
        firsts: dict[Any, tuple[Trial, Option]] = {}
        for outcome, option in (pair for pair in outcomes if pair[0].matched):
            self._promising.update(fill.weight for fill in option)
            firsts.setdefault(tuple(map(_for_any_expert, option)), (outcome, option))
        ranked = sorted(firsts.values(), key=lambda pair: -pair[0].matched)
        return [
            (outcome, option)
            for outcome, option in ranked
            if not option[0].weight.gates or outcome.matched == ranked[0][0].matched
        ]

    def _from_window(
        self, fills_of: Callable[[Weight], Iterable[T]], count: int | None = None
    ) -> list[T]:
        weights = (weight for weight in self.window if weight.is_tied or weight.free)
        by_weight = filter(None, (list(fills_of(weight)) for weight in weights))
        return [fill for fills in itertools.islice(by_weight, count) for fill in fills]

    def _candidates(self, slot: Slot) -> Candidates:
        return Candidates(slot, self._right.input_axis(slot.name), set(self._assigned[slot.name]))

    def _named_fills(self, slot: Slot) -> list[Fill]:
        link = self._named.get(slot.name)
        if link is None or self._assigned[slot.name] or not link.arrangement.fits:
            return []
        weight = self._by_name.get(link.left_name)
        if weight is None or not weight.has_free(link.part):
            return []
        link = link._replace(arrangement=weight.arranged(link.arrangement, link.part))
        return [Fill(weight, link, slot.views[0])]

    def _without_source(self, slot: Slot) -> Option:
        """Random values stay in the slot, so that every later match shows that they have no effect."""
        write = dummy_write(slot)
        shape = write.values.shape
        link = Link(_NO_SOURCE, slot.name, Arrangement(shape, in_order(len(shape)), shape))
        return (Fill(Weight(_NO_SOURCE, write.values, None), link, write.view),)


def has_source(link: Link) -> bool:
    return link.left_name != _NO_SOURCE


def kind_of(option: Option) -> tuple[Any, ...]:
    """What the same fill has in common in every layer."""
    link = option[0].link
    return _unnumbered(link.left_name), option[0].groups, link.part, link.arrangement, len(option)


def _unnumbered(name: str) -> str:
    """Without its first number, which is the layer's."""
    return re.sub(r"\d+", "", name, count=1)


def _for_any_expert(fill: Fill) -> tuple[Any, ...]:
    """Experts are taken in their order, since all orders match until their results are mixed."""
    name, _, arrangement, part, region = fill.link.placement
    if isinstance(part, Part) and fill.weight.values.ndim == 3:
        is_whole_row = part.row is None and (part.axis, part.stop - part.start, part.groups) == (
            0,
            1,
            1,
        )
        part = None if is_whole_row else part._replace(row=part.row and 0)
    return (
        re.sub(r"\d+(?=\D*$)", "", name) if STACKED_EXPERTS.search(name) else name,
        arrangement,
        part,
        region,
    )


def _each(fills: Iterable[Fill]) -> list[Option]:
    return [(fill,) for fill in fills]


def _are_distinct(option: Option) -> bool:
    return len(option) == len({id(x.weight) for x in option}) == len({id(x.view) for x in option})


def is_bias(slot: Slot) -> bool:
    return slot.use in ("add", "addmm") and bool(np.isnan(slot.views[-1]).all())


def _is_plain_matrix(link: Link) -> bool:
    return len(link.arrangement.left_shape) == 2 and link.paired_by != "order"
