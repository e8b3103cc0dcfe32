"""Walks back from the results that differ to the operations at which one side parts from the other."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, groupby

from parity._core.program import Frame, Node, Step
from parity._origin.values import Trace
from parity._report import Site

_MOST_LINES = 4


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
        """The likeliest lines. A wrong layout or mask shows only in the arithmetic after it."""
        starts = self.first.inputs if self.first else self._results
        leading = self._leading_to(starts)
        aside = [n for i in (*self.lost[:1], *leading) for n in self._steps[i].inputs]
        aside = [node for node in aside if node not in self._trace.live]
        after, before = self._one_for_each_line(self.lost), self._one_for_each_line(leading)
        if not after:
            after, before = before[:1], before[1:]
        before = [index for index in before if self._line(index) != self._line(after[0])]
        tables = self._one_for_each_line(self._lost_before(aside, live=False))
        masks = self._one_for_each_line(self._masks(aside))
        ranked = chain(after[:1], tables[:1], before[:1], after[1:2], masks[:1], before[1:2])
        places = {}
        for index in chain(ranked, after[2:3], before[2:], after[3:]):
            places.setdefault(self._line(index), index)
        cut = next(iter(cuts), None)
        stopped = [cut.source.line] if cut and cut.source.line else []
        lines = [line for line in places if line not in stopped][: _MOST_LINES - len(stopped)]
        lines = [*sorted(lines, key=places.__getitem__), *stopped]
        main = self.first or cut or (self._steps[after[0]] if after else None)
        if main is None:
            return Site(side=name)
        return Site.at(
            name,
            [(line.file, line.line) for line in lines if line],
            main.source.function or main.name,
            self._stack(main),
        )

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
        return sorted(found, key=lambda index: (self._steps[index].outputs[0] not in live, -index))

    def _masks(self, nodes: Iterable[Node]) -> list[int]:
        """What made the masks and indices among `nodes`, whose numbers cannot be looked for."""

        def is_neutral(step: Step) -> bool:
            return self._is_lost(step.outputs[0]) is None

        return [
            index
            for index in self._back_from(nodes, through=is_neutral)
            if self._steps[index].kind == "arithmetic" and is_neutral(self._steps[index])
        ]

    def _back_from(self, nodes: Iterable[Node], through: Callable[[Step], bool]) -> Iterator[int]:
        waiting, seen = deque(nodes), {None}
        while waiting:
            if (index := self._trace.producers.get(waiting.popleft())) not in seen:
                seen.add(index)
                yield index
                waiting += self._steps[index].inputs if through(self._steps[index]) else ()

    def _line(self, index: int) -> Frame | None:
        line = self._steps[index].source.line
        return line and line._replace(function="")

    def _one_for_each_line(self, indices: Iterable[int]) -> list[int]:
        firsts: dict[Frame | None, int] = {}
        for index in indices:
            firsts.setdefault(self._line(index), index)
        return [index for line, index in firsts.items() if line]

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
