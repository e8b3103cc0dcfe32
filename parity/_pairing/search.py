"""Assigns the right model's weights one use at a time, by the values that then match the left model's.

Several weights may lead to matching values, as q, k and v do. A wrong choice among them ends at a use that
nothing fits, and is undone. The end of a block settles the choices in it. If none gets that far, the block
has a fault, and the run goes on from the left model's value.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array
from parity._core.blocks import Counterparts
from parity._core.conventions import CONVOLUTIONS, attention_role
from parity._core.program import Node, Step
from parity._core.values import ROUNDED_RTOL
from parity._models.model import Model
from parity._pairing.candidates import Option
from parity._pairing.execution import Execution, Mark, Slot, Write
from parity._pairing.links import Link
from parity._pairing.options import Options, has_source, is_bias, kind_of
from parity._pairing.reference import Reference, row_sums

_MAX_TRIALS = 16_000  # for one block, whose choices multiply; right ports have needed up to 3,200


class _Choice(NamedTuple):
    others: Iterator[Option]
    before: Mark


class Search:
    """A search for the links, block by block.

    Args:
        named: The links that the names suggest, by right array.
        groups: The axis sizes that may be numbers of heads.

    Attributes:
        kept: The right arrays whose own values match, such as a fixed table.
        unpaired: The right arrays that nothing fits.
        unconfirmed: The right arrays that were paired in a block whose end did not match.
        first_stop: The right array at which the values first part, or "" if they part between two.
        doubtful: The right arrays at which the values first part, if another form of them may be all
            that is missing.
    """

    def __init__(
        self,
        execution: Execution,
        reference: Reference,
        right: Model,
        named: Mapping[str, Link],
        groups: Sequence[int],
    ) -> None:
        self._execution, self._reference, self._right = execution, reference, right
        self._options = Options(execution, reference.weights, right, named, groups)
        self._counterparts = Counterparts(reference.blocks, reference.landmarks)
        self._ends = list(map(reference.blocks.position, reference.blocks.cuts))
        self._choices: list[_Choice] = []
        self._final = self._settled = 0  # earlier choices are not undone, and are accounted for
        self._passed: set[Node] = set()
        self._dead_ends: set[Any] = set()  # the kinds of fill after which no other choice helped
        self._has_diverged = self._has_restarted = False
        self.kept: list[str] = []
        self.unpaired: list[str] = []
        self.unconfirmed: list[str] = []
        self.doubtful: list[str] | None = None
        self.first_stop = ""
        self._move_window()

    @property
    def links(self) -> list[Link]:
        return list(filter(has_source, self._all_links()))

    @property
    def idle(self) -> list[str]:
        """The right arrays that have no counterpart, and no effect."""
        return [link.right_name for link in self._all_links() if not has_source(link)]

    @property
    def is_verified(self) -> bool:
        return bool(self._execution.is_verified) and not self._has_restarted

    def run(self) -> None:
        while self._proceed():
            self._pass_cuts()
        self._settle(is_confirmed=self._execution.is_verified)
        self._options.window = self._reference.weights
        for name, array in self._execution.arrays.items():
            while np.isnan(array).any():  # the input does not reach it
                unknown = np.isnan(array)
                rows = range(len(array)) if array.ndim > 1 and not unknown.all() else ()
                empty = [array[at] for at in rows if unknown[at].all()]  # a layer of a stack
                self._guess(Slot(name, (array, *empty[:1])), is_reached=False)

    def _proceed(self) -> bool:
        if self._extend():
            self._has_diverged = False
            return True
        if self._execution.retrace():
            self._passed.clear()
            self._final = len(self._choices)
            return True
        first = next(iter(self._execution.waiting()), None)
        if first is None and self._execution.is_verified:
            return False
        if (first and self._keep_port_values(first[1][0])) or self._recover():
            return True
        first = next(iter(self._execution.waiting()), None)
        if first and self._leave_out(*first):
            return True
        if self.doubtful is None:
            self.first_stop = (
                first[1][0].name if first and self._execution.follows_matches(first[0]) else ""
            )
            self.doubtful = [s.name for s in first[1]] if first and self._is_open(*first) else []
        if self._restart(first and first[0]):
            return True
        if first:
            self._guess(first[1][0])
        return first is not None

    def _extend(self) -> bool:
        """Fill one waiting slot. One with no visible effect yet, such as an early bias, is skipped."""
        waiting = list(self._execution.waiting())
        slots = list({slot.key: slot for _, missing in waiting for slot in missing}.values())
        # Past a fault, only a branch that it does not affect can lead to matching values.
        if not slots or (self._has_diverged and not self._execution.follows_matches(waiting[0][0])):
            return False
        if self._fill(slots[0]) or self._choose(self._options.joint(slots)):
            return True
        ready = self._execution.slots_in_reach()
        others = (slot for slot in slots[1:] if slot.key in ready and not self._has_diverged)
        return any(map(self._fill, others))

    def _recover(self) -> bool:
        """Look for a way on: with a weight of another block, other choices, or another rotary order."""
        taken = self._options.taken
        if self._has_diverged or (taken and kind_of(taken[-1]) in self._dead_ends):
            return False
        if self._extend_from_anywhere() or self._backtrack() or self._reorder_rotary():
            return True
        self._dead_ends.update(map(kind_of, taken[-1:]))
        self._final = len(self._choices)
        return False

    def _extend_from_anywhere(self) -> bool:
        waiting = [slot for _, missing in self._execution.waiting() for slot in missing]
        window = self._options.window
        self._options.window = self._reference.weights
        found = (self._options.single(waiting[0]), self._options.joint(waiting)) if waiting else ()
        option = next(itertools.chain(*found), None)
        self._options.window = window
        return option is not None and self._choose(iter([option]))

    def _backtrack(self) -> bool:
        """Return whether other choices get further. If not, keep those with the most matches."""
        execution, taken, final = self._execution, self._options.taken, self._final
        best, matched, filled = taken[final:], execution.matched, self._filled()
        most, limit = matched, execution.trials + _MAX_TRIALS
        self._jump_back()
        while len(taken) > final and execution.trials < limit:
            if not self._choose(self._undo().others):
                continue
            while True:
                is_further = self._filled() > filled and execution.matched > matched
                if execution.is_verified or is_further or self._matching_cut():
                    return True
                if not self._extend():
                    break
            if execution.matched > most and self._filled() == filled:
                best, most = taken[final:], execution.matched
            self._jump_back()
        if len(taken) > final and self.doubtful is None:
            self.doubtful = [fill.link.right_name for option in best for fill in option]
        self._replace_choices(best)
        return False

    def _jump_back(self) -> None:
        """Undo the last choices, as long as the value that does not match owes nothing to them."""
        execution, taken = self._execution, self._options.taken
        first = next(iter(execution.waiting()), None)
        if first and not execution.follows_matches(first[0]):
            views = execution.views_behind(execution.data_for(first[1][0]))
            while len(taken) > self._final and not _fills_any(taken[-1], views):
                self._undo()

    def _close_behind(self, slot: Slot, option: Option) -> None:
        """A second product that matches proves the choices before it, unless branches may be swapped."""
        execution, is_expert = self._execution, option[0].is_of_an_expert
        is_alone = execution.slots_in_reach() == {slot.key} and option[0].weight.values.ndim > 1
        if (is_expert or is_alone) and not option[0].weight.gates:
            views = execution.views_behind(execution.data_for(slot))
            choices = enumerate(self._options.taken[self._final :], self._final)
            behind = [at for at, other in choices if _fills_any(other, views)]
            is_only_branch = len(behind) == len(self._choices) - self._final
            for at in behind:
                if is_only_branch or self._options.taken[at][0].is_of_an_expert:
                    self._choices[at] = self._choices[at]._replace(others=iter(()))

    def _fill(self, slot: Slot) -> bool:
        options = self._options.single(slot)
        if (option := next(options, None)) is not None:
            self._close_behind(slot, option)
        return option is not None and self._choose(itertools.chain([option], options))

    def _reorder_rotary(self) -> bool:
        """Try the block again with the features of queries and keys paired in the other way."""
        weights, before = self._reference.weights, self._options.taken[self._final :]
        has_queries = any(attention_role(x.weight.name) for option in before for x in option)
        if not has_queries or weights[0].rotary or not (width := self._execution.table_width()):
            return False
        matched, filled, doubtful = self._execution.matched, self._filled(), self.doubtful
        halves = [width] + [width // 2] * (width % 2 == 0 and width > 2)
        for sizes in dict.fromkeys(x for half in halves for x in ((2, half), (half, 2))):
            self._replace_choices([])
            for weight in weights:
                weight.rotary = sizes
            while self._extend() or self._backtrack():
                is_further = self._filled() > filled and self._execution.matched > matched
                if is_further or self._execution.is_verified or self._matching_cut():
                    return True
        for weight in weights:
            weight.rotary = None
        self.doubtful = doubtful
        self._replace_choices(before)
        return False

    def _is_open(self, step: Step, slots: list[Slot]) -> bool:
        """Whether the port may be right where nothing fits, and only hold a weight in another form."""
        execution, blocks = self._execution, self._execution.blocks
        use, size = execution.use_of(step), slots[0].views[-1].size
        if not execution.follows_matches(step) or self._options.fits_otherwise(slots[0]):
            return False
        alike = [w for w in self._options.window if w.free and w.values.size == size]
        alike = alike or [w for w in self._reference.weights if w.free and w.values.size == size]
        if (step is not use and step.kind == "arithmetic") or any(w.is_transformed for w in alike):
            return not any(weight.is_statistic for weight in alike)
        if (index := blocks.position(use.outputs[0])) not in blocks.operands:
            return False
        values = [execution.value(node) if node in blocks.live else None for node in use.inputs]
        sums, ours = row_sums(blocks.program, use, values), next(x for x in values if x is not None)
        if (theirs := self._reference.operand_with(sums)) is None:
            return not sums.size
        # Features in another order are a fault, unless an image has been flattened.
        is_reordered = ours.size == theirs.size and not np.allclose(ours.ravel(), theirs.ravel())
        before = [blocks.program.steps[at].name for at in blocks.operands if at < index][-1:]
        return not is_reordered or bool({*before} & {*CONVOLUTIONS})

    def _pass_cuts(self) -> None:
        while found := self._matching_cut():
            self._passed.add(found[0])
            self._counterparts.passing(found[1], self._execution.blocks.progress(found[0]))
            self._move_window()
            # What a matrix multiplies may be one of several branches, so it settles less.
            final = len(self._choices) if self._execution.blocks.cuts[found[0]] else self._settled
            self._final = max(self._final, final)
            self._settle(is_confirmed=True)
            self.doubtful = self.doubtful if self._has_restarted else None

    def _open_cuts(self) -> Iterator[tuple[Node, Array]]:
        for node in self._execution.blocks.cuts:
            if node not in self._passed and (value := self._execution.value(node)) is not None:
                yield node, value

    def _matching_cut(self) -> tuple[Node, Node] | None:
        for node, value in self._open_cuts():
            if (other := self._counterparts.same(value, ROUNDED_RTOL)) is not None:
                return node, other
        return None

    def _restart(self, waiting: Step | None) -> bool:
        """Go on from the left model's value: at the last cut, or else at the waiting product."""
        execution, blocks = self._execution, self._execution.blocks
        last = max(map(blocks.position, self._passed & blocks.cuts.keys()), default=-1)
        nodes = [node for node, _ in self._open_cuts() if blocks.position(node) > last][:1]
        if waiting:
            operand = blocks.operands.get(blocks.position(execution.use_of(waiting).outputs[0]))
            nodes += [operand] if operand is not None and operand not in self._passed else []
        operands = self._reference.blocks.operands
        free = (w for w in self._options.window if w.free and w.position in operands)
        unused = list(dict.fromkeys(operands[weight.position] for weight in free))
        for node in nodes if execution.may_restart else ():
            self._passed.add(node)
            value = execution.value(node)
            if value is None or value.dtype.kind != "f" or node not in blocks.producers:
                continue
            if not (is_cut := node in blocks.cuts) and self._reference.has(value):
                continue
            if found := self._counterparts.nearest(blocks, node, value, None if is_cut else unused):
                self._counterparts.passing(found.node, blocks.progress(node))
                self._move_window()
                self._settle(is_confirmed=False)
                execution.restart(node, found.value)
                self._final = len(self._choices)
                self._has_diverged, self._has_restarted = False, True
                return True
        return False

    def _settle(self, *, is_confirmed: bool) -> None:
        if not is_confirmed:
            options = self._options.taken[self._settled :]
            self.unconfirmed += [fill.link.right_name for option in options for fill in option]
        self._options.learn(self._settled)
        self._settled = len(self._choices)

    def _move_window(self) -> None:
        """Two blocks' weights, since the port may lack a cut. Those that were passed over come last."""
        start = self._counterparts.position
        after = self._ends[bisect.bisect(self._ends, start) + 1 :]
        weights = [w for w in self._reference.weights if not after or w.position <= after[0]]
        self._options.window = sorted(weights, key=lambda weight: weight.position <= start)

    def _choose(self, options: Iterator[Option]) -> bool:
        if (option := next(options, None)) is not None:
            self._choices.append(_Choice(options, self._execution.mark()))
            self._options.take(option)
            self._execution.commit(fill.write for fill in option)
        return option is not None

    def _undo(self) -> _Choice:
        choice = self._choices.pop()
        self._options.drop()
        self._execution.undo(choice.before)
        self._settled = min(self._settled, len(self._choices))
        return choice

    def _replace_choices(self, options: list[Option]) -> None:
        while len(self._choices) > self._final:
            self._undo()
        for option in options:
            self._choose(iter([option]))

    def _filled(self) -> int:
        return sum(fill.link.size for x in self._options.taken[self._final :] for fill in x)

    def _all_links(self) -> list[Link]:
        return [fill.link for option in self._options.taken for fill in option]

    def _keep_port_values(self, slot: Slot) -> bool:
        write = Write(slot.name, slot.views[0], self._right.values(slot.name))
        is_constant = write.values.min() == write.values.max()  # zeros or ones would change nothing
        is_free = self._options.is_untouched(slot.name)
        if is_constant or not is_free or not self._execution.trial([write]).is_direct:
            return False
        self._execution.commit([write])
        self.kept.append(slot.name)
        self._final = len(self._choices)
        return True

    def _leave_out(self, step: Step, slots: list[Slot]) -> bool:
        """Go on with zeros in a bias that the left model lacks, since a fault may lie behind it."""
        view = slots[0].views[-1]
        write = Write(slots[0].name, view, np.zeros(view.shape))
        if not (is_bias(slots[0]) and self._execution.follows_matches(step)):
            return False
        if self._execution.trial([write]).matched < 2:  # the first is the sum with zeros itself
            return False
        self._execution.commit([write])
        self.unpaired.append(slots[0].name)
        self._final = len(self._choices)
        return True

    def _guess(self, slot: Slot, *, is_reached: bool = True) -> None:
        matched = self._execution.matched
        if option := self._options.guess(slot, is_reached=is_reached):
            by_order = (x._replace(link=x.link._replace(paired_by="order")) for x in option)
            self._choose(iter([tuple(by_order)]))
        else:
            self.unpaired.append(slot.name)
            view = slot.views[-1]
            self._execution.commit([Write(slot.name, view, np.where(np.isnan(view), 0.5, view))])
        self._final, self._has_diverged = len(self._choices), self._execution.matched == matched


def _fills_any(option: Option, views: list[Array]) -> bool:
    return any(np.may_share_memory(fill.view, view) for fill in option for view in views)
