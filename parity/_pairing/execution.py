"""Runs the right model's program as far as it can go while some of its weights are unknown.

An unknown element is NaN. A view of a weight is a real view, so each use names its own elements,
and a result has numbers wherever it depends on known ones alone.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array
from parity._core.program import LOOKUPS, Node, Program, Step

_JOINS = ("concatenate", "cat", "stack")
_PRODUCTS = ("dot_general", "mul", "mm")
# A trial ends after this much arithmetic on the inputs; or this much with nothing found; or in all.
_LOOK_AHEAD, _PATIENCE, _MOST_STEPS = 24, 10, 400


class Slot(NamedTuple):
    """One use of an array: the whole of it, and then the ever smaller views that lead to the use."""

    name: str
    views: tuple[Array, ...]
    use: str = ""  # the name of the operation

    @property
    def key(self) -> tuple[Any, ...]:
        return self.name, self.views[-1].ctypes.data, self.views[-1].size


class Write(NamedTuple):
    name: str
    view: Array
    values: Array


class Outcome(NamedTuple):
    """How many of a trial's values the left model has, out of how many; and the slots in its way.

    `is_direct` says that it has the very first of them.
    """

    found: int
    tried: int
    is_direct: bool
    blockers: list[Slot]


class Mark(NamedTuple):
    steps: int
    writes: int
    found: int
    waiting: frozenset[int]


class Execution:
    """Steps are known by their place in the program.

    Args:
        unknown: The weights' names, by their node.
        known: The values of the other inputs.
        arguments: Those among them that a value must depend on, to count as found.
        is_found: Whether the left model has a value.

    Attributes:
        arrays: The weights so far.
        found: How many values the left model has had.
        trials: How many there have been.
    """

    def __init__(
        self,
        program: Program,
        unknown: Mapping[Node, str],
        known: Mapping[Node, Array],
        arguments: Iterable[Node],
        is_found: Callable[[Array], bool | None],
    ) -> None:
        self.program, self._steps, self._is_found = program, program.steps, is_found
        self.arrays = {
            name: np.full(program.shapes[node], np.nan) for node, name in unknown.items()
        }
        self.found = self.trials = 0
        self._live = program.descendants(arguments)
        self._reached = program.ancestors(program.outputs.values())
        self.reached = {name for node, name in unknown.items() if node in self._reached}
        self._values = {**program.constants, **known}
        self._slots: dict[Node, Slot] = {}
        self._nodes: dict[str, dict[Node, None]] = defaultdict(dict)
        self._gaps: dict[Node, tuple[bool, bool]] = {}  # whether any, and all, are unknown
        for node, name in unknown.items():
            self._values[node] = self.arrays[name]
            self._note_view(node, Slot(name, (self.arrays[name],)))
        self._users = defaultdict(list)
        for index, step in enumerate(self._steps):
            for node in set(step.inputs):
                self._users[node].append(index)
        self._done: dict[int, None] = {}
        self._waiting: set[int] = set()  # for weights alone
        self._writes: list[Write] = []
        self._advance(range(len(self._steps)))

    @property
    def is_verified(self) -> bool:
        """Whether it has run to the end, with outputs that the left model has too."""
        outputs = self.program.outputs.values()
        if not all(node in self._values for node in outputs):
            return False
        verdicts = [self._is_found(self._values[node]) for node in outputs if node in self._live]
        return True in verdicts and False not in verdicts

    def waiting(self) -> Iterable[tuple[Step, list[Slot]]]:
        """In order, the steps that lack only weights, each with the slots that it lacks."""
        for index in sorted(self._waiting):
            step = self._steps[index]
            nodes = filter(self._has_gaps, step.inputs)
            yield step, [self._slot(step, node) for node in nodes]

    def sizes_of_uses(self) -> Counter[int]:
        """How many arrays, and views of them, there are of each size."""
        return Counter(size for _, _, size in {slot.key for slot in self._slots.values()})

    def spans_later_uses(self, slot: Slot, view: Array) -> bool:
        """Whether `view` also has elements that only steps which cannot run yet will use."""
        if view.size <= slot.views[-1].size:
            return False
        now = {other.key for _, slots in self.waiting() for other in slots}
        return any(
            (other := self._slots[node]).key not in now
            and other.views[-1].size < view.size
            and np.may_share_memory(other.views[-1], view)
            and any(index not in self._done for index in self._users[node])
            for node in self._nodes[slot.name]
        )

    def follows_found_values(self, step: Step) -> bool:
        """Whether the left model has all that the step's weights are to be combined with."""
        while self._live.isdisjoint(step.inputs) and (users := self._users_of(step.outputs)):
            step = self._steps[min(users)]
        inputs = [self._values.get(node) for node in step.inputs if node in self._live]
        return not any(x is not None and self._is_found(x) is False for x in inputs)

    def mark(self) -> Mark:
        return Mark(len(self._done), len(self._writes), self.found, frozenset(self._waiting))

    def commit(self, writes: Iterable[Write]) -> None:
        steps = []
        for write in writes:
            self._writes.append(write)
            steps += self._users_of(self._write(write))
        self._advance(steps)

    def undo(self, mark: Mark) -> None:
        while len(self._done) > mark.steps:
            for node in self._steps[self._done.popitem()[0]].outputs:
                del self._values[node]
                if slot := self._slots.pop(node, None):
                    del self._nodes[slot.name][node]
                    self._gaps.pop(node, None)
        while len(self._writes) > mark.writes:
            self._write(self._writes.pop(), erase=True)
        self.found, self._waiting = mark.found, set(mark.waiting)

    def trial(self, writes: Iterable[Write]) -> Outcome:
        """Look a few steps ahead with these weights, and then take them back."""
        writes = list(writes)
        self.trials += 1
        touched = {node for write in writes for node in self._write(write)}
        try:
            return self._look_ahead(touched)
        finally:
            for write in writes:
                self._write(write, erase=True)

    def _look_ahead(self, touched: set[Node]) -> Outcome:
        queue, new = sorted(set(self._users_of(touched))), dict[Node, Any]()
        seen, blockers = set(queue), []
        found = tried = idle = count = 0
        is_direct = False
        while queue and tried < _LOOK_AHEAD and idle < _PATIENCE and count < _MOST_STEPS:
            index = heapq.heappop(queue)
            step = self._steps[index]
            if index in self._done or not all(n in new or n in self._values for n in step.inputs):
                continue
            empty = [n for n in step.inputs if n not in touched and self._is_empty(n)]
            if empty and step.name not in _JOINS:
                blockers += [self._slot(step, node) for node in empty]
                continue
            count += 1
            results = step.compute(*(new[n] if n in new else self._values[n] for n in step.inputs))
            if all(map(_is_all_unknown, results)):
                continue
            new.update(zip(step.outputs, results, strict=True))
            if self._counts(step) and (verdicts := set(map(self._is_found, results)) - {None}):
                tried, found = tried + 1, found + (True in verdicts)
                is_direct |= found == tried
                idle = 0 if True in verdicts else idle + 1
            for user in set(self._users_of(step.outputs)) - seen:
                seen.add(user)
                heapq.heappush(queue, user)
        return Outcome(found, tried, is_direct, blockers)

    def _advance(self, indices: Iterable[int]) -> None:
        queue = sorted(seen := set(indices))
        while queue:
            index = heapq.heappop(queue)
            step = self._steps[index]
            if index in self._done or (results := self._results(index, step)) is None:
                continue
            self._done[index] = None
            self._waiting.discard(index)
            self._values.update(zip(step.outputs, results, strict=True))
            self.found += self._counts(step) and any(map(self._is_found, results))
            for user in set(self._users_of(step.outputs)) - seen:
                seen.add(user)
                heapq.heappush(queue, user)

    def _results(self, index: int, step: Step) -> Any:
        """None while the step cannot run."""
        inputs = [self._values.get(node) for node in step.inputs]
        is_ready = all(node in self._values for node in step.inputs)
        if is_ready and step.kind in ("view", "cut") and step.inputs[0] in self._slots:
            results, slot = step.compute(*inputs), self._slots[step.inputs[0]]
            if all(np.may_share_memory(result, slot.views[0]) for result in results):
                for node, result in zip(step.outputs, results, strict=True):
                    self._note_view(node, _narrowed(slot, result))
                return results
        if is_ready and not any(map(self._has_gaps, step.inputs)):
            return step.compute(*inputs)
        # A recurrent layer's first state hides its weights until the second step.
        if step.name in _PRODUCTS and any(x is not None and not np.any(x) for x in inputs):
            return [np.zeros(self.program.shapes[step.outputs[0]])]
        if is_ready and not self._reached.isdisjoint(step.outputs):
            self._waiting.add(index)
        return None

    def _write(self, write: Write, *, erase: bool = False) -> list[Node]:
        """The nodes that may have changed."""
        write.view[...] = np.nan if erase else write.values.reshape(write.view.shape)
        nodes = self._nodes[write.name]
        changed = [n for n in nodes if np.may_share_memory(self._slots[n].views[-1], write.view)]
        for node in changed:
            self._gaps.pop(node, None)
        return changed

    def _counts(self, step: Step) -> bool:
        is_new = step.kind in ("arithmetic", "extra") or step.name in LOOKUPS
        return is_new and step.outputs[0] in self._live

    def _users_of(self, nodes: Iterable[Node]) -> list[int]:
        return [index for node in nodes for index in self._users[node]]

    def _note_view(self, node: Node, slot: Slot) -> None:
        self._slots[node], self._nodes[slot.name][node] = slot, None

    def _slot(self, step: Step, node: Node) -> Slot:
        return self._slots[node]._replace(use=step.name)

    def _has_gaps(self, node: Node) -> bool:
        return self._gaps_in(node)[0]

    def _is_empty(self, node: Node) -> bool:
        return self._gaps_in(node)[1]

    def _gaps_in(self, node: Node) -> tuple[bool, bool]:
        if node not in self._slots:
            return False, False
        if node not in self._gaps:
            unknown = np.isnan(self._slots[node].views[-1])
            self._gaps[node] = bool(unknown.any()), bool(unknown.size and unknown.all())
        return self._gaps[node]


def _narrowed(slot: Slot, view: Array) -> Slot:
    """With `view` if it is smaller, in the order of memory and without what broadcasting repeats."""
    view = view[
        tuple(slice(1) if step == 0 else slice(None, None, np.sign(step)) for step in view.strides)
    ]
    view = np.asarray(view).squeeze()
    if view.size >= slot.views[-1].size:
        return slot
    view = view.transpose(np.argsort(view.strides)[::-1])
    view.flags.writeable = True
    return slot._replace(views=(*slot.views, view))


def _is_all_unknown(value: Any) -> bool:
    is_floating = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size
    return bool(is_floating and np.isnan(value.flat[0]) and np.isnan(value).all())
