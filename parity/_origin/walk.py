"""Walks back from the results that differ to the operations at which one side parts from the other."""

import linecache
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, groupby

from parity._core.program import LOOKUPS, Node, Step
from parity._origin.values import Trace
from parity._report import Site

_MOST_LINES = 4
_GAP = 4  # lines between two operations, within which one without any may be at fault
_ASSIGNMENT = re.compile(r"\s*[\w, .]+ [-+*/]?= ")

Line = tuple[str, int]
Placed = tuple[Line, float]  # with its place in the program


class Walk:
    """One side's way back. Operations are known by their place in the program.

    A harmless difference, such as scaling before or after a product, joins the other side again at
    a value that both have. The walk stops there, and so never meets it.

    Attributes:
        lost: The arithmetic whose results the other side lacks, the farthest from the end first.
    """

    def __init__(self, trace: Trace, results: Collection[Node], tolerance: float) -> None:
        self._trace, self._results, self._tolerance = trace, results, tolerance
        self._steps = trace.program.steps
        self.lost = self._lost_before(results, live=True)

    @property
    def first(self) -> Step | None:
        return self._steps[self.lost[0]] if self.lost else None

    @property
    def distance(self) -> float:
        """The first operation's."""
        nodes = self.first.outputs if self.first else ()
        return max((self._trace.distance(node) or 0.0 for node in nodes), default=0.0)

    def site(self, name: str, cuts: Iterable[Step] = ()) -> Site:
        cut = next(iter(cuts), None)
        stopped = [cut.source.line[:2]] if cut and cut.source.line else []
        places: dict[Line, float] = {}
        for line, place in self._ranked():
            if line not in stopped and len(places) + len(stopped) < _MOST_LINES:
                places.setdefault(line, place)
        last = next(iter(self._leading_to(self._results)), None)
        main = self.first or cut or (None if last is None else self._steps[last])
        if main is None:
            return Site(side=name)
        lines = [*sorted(places, key=places.__getitem__), *stopped]
        own = main.source.line and main.source.line[:2]
        operation = main.source.function or main.name
        return Site.at(name, lines, own if own in lines else None, operation, self._stack(main))

    def _ranked(self) -> Iterator[Placed]:
        """The likeliest lines first. A wrong layout or mask shows only in the arithmetic after it."""
        starts = self._entering(self.lost[0]) if self.lost else self._results
        leading = self._leading_to(starts)
        aside = [*starts, *(node for index in leading for node in self._steps[index].inputs)]
        fixed = [node for node in aside if node not in self._trace.live]
        telling = [index for index in leading if not self._is_neutral(self._steps[index])]
        after, before = self._lines(self.lost), self._lines(telling or leading)
        if not after:
            after, before = before[:1], before[1:]
        before = _other_than(before, after[:1])
        moves = (index for index in telling if self._steps[index].kind != "arithmetic")
        layouts = _other_than(self._lines(moves), after[:1] + before[:1])
        tables = _other_than(self._lines(self._lost_before(fixed, live=False)), after[:1])
        masks = self._lines([*self._lookups(), *self._masks(aside)])
        masks = _other_than(masks, after[:1] + before[:1])
        calls, returns, skipped = self._crossing(telling)
        kinds = after, tables, before, masks, layouts, skipped, calls, returns
        firsts = (kind[:1] for kind in kinds)
        return chain(*firsts, after[1:2], layouts[1:], before[1:], after[2:])

    def _entering(self, first: int) -> list[Node]:
        """What the operation's line was given, as by a fused layer or a call to the framework."""
        stack = self._steps[first].source.stack

        def is_inside(step: Step) -> bool:
            return bool(stack) and step.source.stack == stack

        inside = self._back_from(self._steps[first].inputs, through=is_inside)
        indices = [first, *(index for index in inside if is_inside(self._steps[index]))]
        return [node for index in indices for node in self._steps[index].inputs]

    def _crossing(self, leading: list[int]) -> tuple[list[Placed], list[Placed], list[Placed]]:
        """The way from the last value that agrees to the first operation that does not.

        That is the calls that it goes into, where a wrong argument would be; those that it returns
        from, where a term may be missing; and any assignment on the way that runs no operation.
        """
        if self.first is None:
            return [], [], []
        here, place = self.first.source.stack, self.lost[0]
        stacks = (self._steps[index].source.stack for index in leading)
        there = next((stack for stack in stacks if stack and stack != here), ())
        pairs = enumerate(zip(here, there, strict=False))
        depth = next((at for at, (a, b) in pairs if a != b), min(len(there), len(here)))
        calls = [(frame[:2], place - 0.25) for frame in here[depth:-1] if frame.file]
        returns = [(frame[:2], place - 0.75) for frame in there[depth:-1][::-1] if frame.file]
        if depth == min(len(here), len(there)):
            return calls, returns, []
        gap = range(here[depth].line - 1, there[depth].line, -1)
        passed = [(here[depth].file, number) for number in gap if len(gap) < _GAP]
        passed += [(there[-1].file, there[-1].line + 1)] if len(there) > depth + 1 else []
        used = {frame[:2] for step in self._steps for frame in step.source.stack}
        skipped = [
            (line, place - 0.5)
            for line in passed
            if line not in used and _ASSIGNMENT.match(linecache.getline(*line))
        ]
        return calls, returns, skipped

    def _is_lost(self, node: Node) -> bool | None:
        distance = self._trace.distance(node)
        return None if distance is None else distance > self._tolerance

    def _lost_before(self, results: Iterable[Node], *, live: bool) -> list[int]:
        """Through values that are not found. Depth, and not order, since a port may hoist work."""
        depths = {node: 0 for node in results if self._is_lost(node) is not False}
        lost = {}
        for index in reversed(range(len(self._steps))):
            step = self._steps[index]
            if reached := [node for node in step.outputs if node in depths]:
                depth = max(depths[node] for node in reached)
                if step.kind == "arithmetic" and any(map(self._is_lost, reached)):
                    lost[index] = depth = depth + 1
                for node in step.inputs:
                    if (node in self._trace.live) == live and self._is_lost(node) is not False:
                        depths[node] = max(depths.get(node, 0), depth)
        return sorted(lost, key=lambda index: (-lost[index], index))

    def _leading_to(self, nodes: Iterable[Node]) -> list[int]:
        """The views and moves before `nodes`, and the last arithmetic that agrees; nearest first."""
        live = self._trace.live
        found = []
        for index in self._back_from(nodes, through=lambda step: step.kind != "arithmetic"):
            step = self._steps[index]
            if step.outputs[0] in live or step.kind != "arithmetic":
                found.append(index)

        def rank(index: int) -> tuple[bool, bool, int]:
            node = self._steps[index].outputs[0]
            return not self._is_lost(node), node not in live, -index

        return sorted(found, key=rank)

    def _lookups(self) -> list[int]:
        """What picked the first operation's fixed operands out of a table; nearest first."""
        operands = self.first.inputs if self.first else ()
        fixed = [node for node in operands if node not in self._trace.live]
        path = list(self._back_from(fixed, through=lambda step: step.kind != "arithmetic"))
        is_lookup = any(self._steps[index].name in LOOKUPS for index in path)
        return [index for index in path if is_lookup and self._steps[index].kind != "arithmetic"]

    def _masks(self, nodes: Iterable[Node]) -> list[int]:
        """What made the masks and indices among `nodes`, whose numbers cannot be looked for."""
        return [
            index
            for index in self._back_from(nodes, through=self._is_neutral)
            if self._steps[index].kind == "arithmetic" and self._is_neutral(self._steps[index])
        ]

    def _is_neutral(self, step: Step) -> bool:
        """Whether its result has no number to tell by. A view is as its input is."""
        producers = self._trace.producers
        while step.kind in ("view", "cut") and step.inputs[0] in producers:
            step = self._steps[producers[step.inputs[0]]]
        return step.kind not in ("view", "cut") and self._is_lost(step.outputs[0]) is None

    def _back_from(self, nodes: Iterable[Node], through: Callable[[Step], bool]) -> Iterator[int]:
        waiting, seen = deque(nodes), set()
        while waiting:
            index = self._trace.producers.get(waiting.popleft())
            if index is not None and index not in seen:
                seen.add(index)
                yield index
                waiting += self._steps[index].inputs if through(self._steps[index]) else ()

    def _lines(self, indices: Iterable[int]) -> list[Placed]:
        """Each line once."""
        firsts: dict[Line, float] = {}
        for index in indices:
            if line := self._steps[index].source.line:
                firsts.setdefault(line[:2], index)
        return list(firsts.items())

    def _stack(self, step: Step) -> list[str]:
        source = step.source
        calls = [
            f"{frame.file}:{frame.line} in {frame.function}"
            if frame.file
            else f"iteration {frame.line} of {frame.function}"
            for frame in source.stack or filter(None, [source.layer])
        ]
        if source.scope and source.scope.name:
            calls.append(f"in the module {source.scope.name}")
        elif source.stack and not self._trace.program.cotangents:
            placed = (other for other in self._steps if other.source.stack)
            visits = [
                any(other is step for other in run)
                for is_here, run in groupby(
                    placed, lambda other: other.source.stack == source.stack
                )
                if is_here
            ]
            if len(visits) > 1 and True in visits:
                calls.append(f"visit {visits.index(True) + 1} of {len(visits)} to this line")
        return calls


def _other_than(lines: list[Placed], taken: list[Placed]) -> list[Placed]:
    return [(line, place) for line, place in lines if line not in dict(taken)]
