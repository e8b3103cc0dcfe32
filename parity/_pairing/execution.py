"""Runs the right model's program as far as possible while some of its weights are unknown.

An unknown element is NaN. A view of a weight is a real NumPy view, so each use identifies the
elements that it reads, and a result is known wherever it depends only on known elements.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array
from parity._core.conventions import PRODUCTS
from parity._core.program import LOOKUPS, Node, Program, Step

_CONCATENATIONS = ("concatenate", "cat", "stack")
# A trial ends at the first of these limits. Each is about one layer's worth: a right weight leads to a
# match within its own layer, and running further only costs time.
_LOOK_AHEAD = 24  # compared values
_PATIENCE = 10  # compared values in a row without a match, as in a norm that is written differently
_MAX_STEPS = 400  # operations of any kind, most of which are views


class Slot(NamedTuple):
    """One use of a weight array. `views` has the whole array, then each smaller view up to the use."""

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


class Trial(NamedTuple):
    """The result of a trial.

    Attributes:
        matched: The number of its values that the left model computes too.
        tried: The number of its values that were compared.
        is_direct: Whether the first of them matched.
        blockers: The unknown slots that stopped it.
    """

    matched: int
    tried: int
    is_direct: bool
    blockers: list[Slot]


class Mark(NamedTuple):
    steps: int
    writes: int
    matched: int
    waiting: frozenset[int]


class Execution:
    """A partial run that can be extended and undone. Steps are identified by their index.

    Args:
        program: The right model's program.
        unknown: The names of the weights, by node.
        known: The values of the other inputs.
        arguments: The known inputs that a value must depend on to count as a match.
        has_match: Returns whether the left model computes a value too.

    Attributes:
        arrays: The weights, with NaN where they are still unknown.
        matched: The number of values that have matched so far.
        trials: The number of trials so far.
    """

    def __init__(
        self,
        program: Program,
        unknown: Mapping[Node, str],
        known: Mapping[Node, Array],
        arguments: Iterable[Node],
        has_match: Callable[[Array], bool | None],
    ) -> None:
        self.program, self._steps, self._has_match = program, program.steps, has_match
        self.arrays = {
            name: np.full(program.shapes[node], np.nan) for node, name in unknown.items()
        }
        self.matched = self.trials = 0
        self._live = program.descendants(arguments)
        self._reached = program.ancestors(program.outputs.values())
        self.reached = {name for node, name in unknown.items() if node in self._reached}
        self._values = {**program.constants, **known}
        self._slots: dict[Node, Slot] = {}
        self._nodes: dict[str, dict[Node, None]] = defaultdict(dict)
        self._unknowns: dict[Node, tuple[bool, bool]] = {}  # (any unknown, all unknown)
        for node, name in unknown.items():
            self._values[node] = self.arrays[name]
            self._record_view(node, Slot(name, (self.arrays[name],)))
        self._users = defaultdict(list)
        for index, step in enumerate(self._steps):
            for node in set(step.inputs):
                self._users[node].append(index)
        self._done: dict[int, None] = {}
        self._waiting: set[int] = set()  # the steps that lack only weights
        self._writes: list[Write] = []
        self._advance(range(len(self._steps)))

    @property
    def is_verified(self) -> bool:
        """Whether the program has run to the end, with outputs that match values of the left model."""
        outputs = self.program.outputs.values()
        if not all(node in self._values for node in outputs):
            return False
        matches = [self._has_match(self._values[node]) for node in outputs if node in self._live]
        return True in matches and False not in matches

    def waiting(self) -> Iterable[tuple[Step, list[Slot]]]:
        """Yield, in order, each step that lacks only weights, with the slots that it lacks."""
        for index in sorted(self._waiting):
            step = self._steps[index]
            nodes = filter(self._has_unknowns, step.inputs)
            yield step, [self._slot(step, node) for node in nodes]

    def sizes_of_uses(self) -> Counter[int]:
        """Count the arrays and their views by size."""
        return Counter(size for _, _, size in {slot.key for slot in self._slots.values()})

    def spans_later_uses(self, slot: Slot, view: Array) -> bool:
        """Return whether `view` includes elements for steps that cannot run yet."""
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

    def follows_matches(self, step: Step) -> bool:
        """Return whether all the values that the step's weights are combined with have matched."""
        while self._live.isdisjoint(step.inputs) and (users := self._users_of(step.outputs)):
            step = self._steps[min(users)]
        inputs = [self._values.get(node) for node in step.inputs if node in self._live]
        return not any(x is not None and self._has_match(x) is False for x in inputs)

    def mark(self) -> Mark:
        return Mark(len(self._done), len(self._writes), self.matched, frozenset(self._waiting))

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
                    self._unknowns.pop(node, None)
        while len(self._writes) > mark.writes:
            self._write(self._writes.pop(), erase=True)
        self.matched, self._waiting = mark.matched, set(mark.waiting)

    def trial(self, writes: Iterable[Write]) -> Trial:
        """Run a few steps ahead with these weights, and then erase them."""
        writes = list(writes)
        self.trials += 1
        touched = {node for write in writes for node in self._write(write)}
        try:
            return self._look_ahead(touched)
        finally:
            for write in writes:
                self._write(write, erase=True)

    def _look_ahead(self, touched: set[Node]) -> Trial:
        queue, new = sorted(set(self._users_of(touched))), dict[Node, Any]()
        seen, blockers = set(queue), []
        matched = tried = misses = count = 0
        is_direct = False
        while queue and tried < _LOOK_AHEAD and misses < _PATIENCE and count < _MAX_STEPS:
            index = heapq.heappop(queue)
            step = self._steps[index]
            if index in self._done or not all(n in new or n in self._values for n in step.inputs):
                continue
            empty = [n for n in step.inputs if n not in touched and self._is_empty(n)]
            if empty and step.name not in _CONCATENATIONS:
                blockers += [self._slot(step, node) for node in empty]
                continue
            count += 1
            results = step.compute(*(new[n] if n in new else self._values[n] for n in step.inputs))
            if all(map(_is_all_unknown, results)):
                continue
            new.update(zip(step.outputs, results, strict=True))
            if self._is_comparable(step) and (
                matches := set(map(self._has_match, results)) - {None}
            ):
                tried, matched = tried + 1, matched + (True in matches)
                is_direct |= matched == tried
                misses = 0 if True in matches else misses + 1
            for user in set(self._users_of(step.outputs)) - seen:
                seen.add(user)
                heapq.heappush(queue, user)
        return Trial(matched, tried, is_direct, blockers)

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
            self.matched += self._is_comparable(step) and any(map(self._has_match, results))
            for user in set(self._users_of(step.outputs)) - seen:
                seen.add(user)
                heapq.heappush(queue, user)

    def _results(self, index: int, step: Step) -> Any:
        """Return the step's results, or None if it cannot run yet."""
        inputs = [self._values.get(node) for node in step.inputs]
        is_ready = all(node in self._values for node in step.inputs)
        if is_ready and step.kind in ("view", "cut") and step.inputs[0] in self._slots:
            results, slot = step.compute(*inputs), self._slots[step.inputs[0]]
            if all(np.may_share_memory(result, slot.views[0]) for result in results):
                for node, result in zip(step.outputs, results, strict=True):
                    self._record_view(node, _narrowed(slot, result))
                return results
        if is_ready and not any(map(self._has_unknowns, step.inputs)):
            return step.compute(*inputs)
        if step.name in PRODUCTS and any(x is not None and not np.any(x) for x in inputs):
            return [np.zeros(self.program.shapes[step.outputs[0]])]
        if is_ready and not self._reached.isdisjoint(step.outputs):
            self._waiting.add(index)
        return None

    def _write(self, write: Write, *, erase: bool = False) -> list[Node]:
        """Apply or erase a write, and return the nodes that may have changed."""
        write.view[...] = np.nan if erase else write.values.reshape(write.view.shape)
        nodes = self._nodes[write.name]
        changed = [n for n in nodes if np.may_share_memory(self._slots[n].views[-1], write.view)]
        for node in changed:
            self._unknowns.pop(node, None)
        return changed

    def _is_comparable(self, step: Step) -> bool:
        is_new = step.kind in ("arithmetic", "extra") or step.name in LOOKUPS
        return is_new and step.outputs[0] in self._live

    def _users_of(self, nodes: Iterable[Node]) -> list[int]:
        return [index for node in nodes for index in self._users[node]]

    def _record_view(self, node: Node, slot: Slot) -> None:
        self._slots[node], self._nodes[slot.name][node] = slot, None

    def _slot(self, step: Step, node: Node) -> Slot:
        return self._slots[node]._replace(use=step.name)

    def _has_unknowns(self, node: Node) -> bool:
        return self._unknowns_in(node)[0]

    def _is_empty(self, node: Node) -> bool:
        return self._unknowns_in(node)[1]

    def _unknowns_in(self, node: Node) -> tuple[bool, bool]:
        if node not in self._slots:
            return False, False
        if node not in self._unknowns:
            unknown = np.isnan(self._slots[node].views[-1])
            self._unknowns[node] = bool(unknown.any()), bool(unknown.size and unknown.all())
        return self._unknowns[node]


def _narrowed(slot: Slot, view: Array) -> Slot:
    """Append `view` to the slot if it is smaller, in memory order and without broadcast axes."""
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
