"""Runs the right model's program as far as possible while some of its weights are unknown.

An unknown element is NaN. A view of a weight is a real NumPy view, so each use identifies the
elements that it reads, and a result is known wherever it depends only on known elements.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array, is_inexact
from parity._core.conventions import MATRIX_PRODUCTS, PRODUCTS
from parity._core.program import LOOKUPS, Node, Step
from parity._pairing.tracing import Traced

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
        traced: The right model's program.
        trace: Records it again, with other weights.
        own: The values that the model holds for the weights to be found.
        known: The values of the weights that are given.
        has_match: `Reference.has`.

    Attributes:
        arrays: The weights, with NaN where they are still unknown.
        matched: The number of values that have matched so far.
        trials: The number of trials so far.
    """

    def __init__(
        self,
        traced: Traced,
        trace: Callable[[Mapping[str, Array]], Traced],
        own: Mapping[str, Array],
        known: Mapping[str, Array],
        has_match: Callable[..., bool | None],
    ) -> None:
        self._trace, self._own, self._has_match = trace, own, has_match
        self._known = {
            name: np.asarray(x, np.float64 if is_inexact(x) else None) for name, x in known.items()
        }
        self.arrays = {n: np.full(x.shape, np.nan) for n, x in own.items() if n not in known}
        self.trials = 0
        self._writes: list[Write] = []
        self._start(traced)

    def _start(self, traced: Traced) -> None:
        program = self.program = traced.program
        self._steps, self.blocks, self._routes = program.steps, traced.blocks, traced.routes
        self.matched, self._traced_with = 0, len(self._writes)
        self._live = traced.blocks.live
        self._reached = program.ancestors(program.outputs.values())
        self.reached = {name for node, name in traced.weights.items() if node in self._reached}
        self._values = {**program.constants, **traced.arguments}
        self._slots: dict[Node, Slot] = {}
        self._nodes: dict[str, dict[Node, None]] = defaultdict(dict)
        self._unknowns: dict[Node, tuple[bool, bool]] = {}  # (any unknown, all unknown)
        for node, name in traced.weights.items():
            self._values[node] = self._known[name] if name in self._known else self.arrays[name]
            if name in self.arrays:
                self._record_view(node, Slot(name, (self.arrays[name],)))
        self._users = defaultdict(list)
        for index, step in enumerate(self._steps):
            for node in set(step.inputs):
                self._users[node].append(index)
        self._done: dict[int, None] = {}
        self._waiting: set[int] = set()  # the steps that lack only weights
        self._advance(range(len(self._steps)))

    def retrace(self) -> bool:
        """Record the model again if the weights found so far route its tokens in another way."""
        routes = (node for node in self._routes if node in self._values)
        if self._traced_with == len(self._writes) or not any(map(self._is_rerouted, routes)):
            return False
        filled = {n: np.where(np.isnan(x), self._own[n], x) for n, x in self.arrays.items()}
        self._start(self._trace(filled | self._known))
        return True

    @property
    def may_restart(self) -> bool:
        """A recording holds for one routing, and the model cannot be made to take a restart's."""
        return not self._routes

    def restart(self, node: Node, value: Array) -> None:
        """Give a computed node another value. No earlier mark can be returned to."""
        stale = {node}
        for index in range(self.blocks.position(node) + 1, len(self._steps)):
            if not stale.isdisjoint((step := self._steps[index]).inputs):
                self._waiting.discard(index)
                if self._done.pop(index, True) is None:
                    stale.update(step.outputs)
                    for output in step.outputs:
                        del self._values[output]
        self._values[node] = value
        self._advance(self._users_of(stale))

    def value(self, node: Node) -> Any:
        return self._values.get(node)

    @property
    def outputs(self) -> list[Any]:
        return [self._values[n] for n in self.program.outputs.values() if n in self._live]

    @property
    def is_verified(self) -> bool:
        """Whether the program has run to the end, with outputs that match values of the left model."""
        if not all(node in self._values for node in self.program.outputs.values()):
            return False
        matches = list(map(self._has_match, self.outputs))
        return True in matches and False not in matches

    def waiting(self) -> Iterable[tuple[Step, list[Slot]]]:
        """Yield each step that lacks only weights, with the slots that it lacks: first those with data."""
        for index in sorted(
            self._waiting, key=lambda at: (not self._has_data(self._steps[at]), at)
        ):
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

    def use_of(self, step: Step) -> Step:
        """The step at which this one's result first meets the data."""
        while self._live.isdisjoint(step.inputs) and (users := self._users_of(step.outputs)):
            step = self._steps[min(users)]
        return step

    def slots_in_reach(self) -> set[Any]:
        """The keys of the waiting slots whose data has been computed, in the first block that has any."""
        steps = ((step, slots) for step, slots in self.waiting() if self._has_data(step))
        ready = [
            (self.blocks.position(self.use_of(step).outputs[0]), slots) for step, slots in steps
        ]
        first = min((at for at, _ in ready), default=0)
        end = next((at for at in map(self.blocks.position, self.blocks.cuts) if at >= first), None)
        return {slot.key for at, slots in ready if end is None or at <= end for slot in slots}

    def views_behind(self, nodes: Iterable[Node]) -> list[Array]:
        """The parts of weights that these nodes are computed from, since the last residual stream."""
        pending, seen, views = list(nodes), set[Node](), []
        while pending:
            if (node := pending.pop()) in self._slots:
                views.append(self._slots[node].views[-1])
            elif node not in seen and node in self.blocks.producers:
                is_start = (
                    bool(seen) and self.blocks.cuts.get(node) and self._has_match(self.value(node))
                )
                pending += () if is_start else self._steps[self.blocks.producers[node]].inputs
                seen.add(node)
        return views

    def data_for(self, slot: Slot) -> list[Node]:
        """The computed values that a waiting slot is about to be combined with."""
        steps = (step for step, slots in self.waiting() if any(x.key == slot.key for x in slots))
        inputs = (node for step in steps for node in self.use_of(step).inputs)
        return [node for node in inputs if node in self._live and node in self._values]

    def table_width(self) -> int:
        """The width of the last fixed table that turned a matching value into another, or 0."""
        for step in (self._steps[index] for index in reversed(self._done)):
            tables = [node for node in step.inputs if node not in self._live]
            if step.name != "mul" or len(tables) != 1 or tables[0] in self._slots:
                continue
            sizes = [size for size in self.program.shapes[tables[0]] if size > 1]
            if len(sizes) > 1 and self.follows_matches(step):
                return 0 if self._has_match(self._values[step.outputs[0]]) else sizes[-1]
        return 0

    def follows_matches(self, step: Step) -> bool:
        """Return whether all the values that the step's weights are combined with have matched."""
        step = self.use_of(step)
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
            inputs = [new[n] if n in new else self._values[n] for n in step.inputs]
            results = self._computed(step, inputs)
            if results is None or all(map(_is_all_unknown, results)):
                continue
            new.update(zip(step.outputs, results, strict=True))
            if matches := self._matches(step, inputs, results):
                is_direct |= any(matches) and not tried
                tried, matched = tried + 1, matched + sum(matches)
                misses = 0 if any(matches) else misses + 1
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
            self.matched += sum(self._matches(step, map(self._values.get, step.inputs), results))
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
            return self._computed(step, inputs)
        if step.name in PRODUCTS and any(x is not None and not np.any(x) for x in inputs):
            return [np.zeros(self.program.shapes[step.outputs[0]])]
        if is_ready and not self._reached.isdisjoint(step.outputs):
            self._waiting.add(index)
        return None

    def _has_data(self, step: Step) -> bool:
        return all(node in self._values for node in self.use_of(step).inputs if node in self._live)

    def _computed(self, step: Step, inputs: list[Any]) -> Any:
        """The results, or None if the step was recorded for another routing."""
        if self._routes:
            routes = zip(step.inputs, inputs, strict=True)
            if any(n in self._routes and not np.array_equal(self._routes[n], x) for n, x in routes):
                return None
        return step.compute(*inputs)

    def _is_rerouted(self, node: Node) -> bool:
        return not np.array_equal(self._routes[node], self._values[node])

    def _write(self, write: Write, *, erase: bool = False) -> list[Node]:
        """Apply or erase a write, and return the nodes that may have changed."""
        write.view[...] = np.nan if erase else write.values.reshape(write.view.shape)
        nodes = self._nodes[write.name]
        changed = [n for n in nodes if np.may_share_memory(self._slots[n].views[-1], write.view)]
        for node in changed:
            self._unknowns.pop(node, None)
        return changed

    def _matches(self, step: Step, inputs: Iterable[Any], results: Any) -> list[bool]:
        """For each new and distinctive result. A norm's statistics do not depend on its weights."""
        is_new = step.kind in ("arithmetic", "extra") or step.name in LOOKUPS
        if not (is_new and step.outputs[0] in self._live):
            return []
        matches = []
        for result in results if step.kind == "extra" else results[:1]:
            match = self._has_match(result)
            # Behind a fault that spares some tokens, a part matches too.
            if match and not self._has_match(result, in_part=False):
                data = (x for n, x in zip(step.inputs, inputs, strict=True) if n in self._live)
                match = step.name not in MATRIX_PRODUCTS or any(map(self._has_match, data))
            matches += [] if match is None else [match]
        return matches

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
