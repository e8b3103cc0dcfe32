"""Walks back from the results that differ to the operations at which the two sides diverge.

The walk stops at values that the other side has too. A harmless difference, such as scaling before or
after a product, rejoins the other side at such a value, so it is never reached. Integers and masks
match by chance, and count as neither. The earliest operation that remains is the origin. The other
lines shown are those of the last value that agrees, and of the nearest table, mask, reshape and call
that lead into it. A `stop_gradient` or `detach` leaves no operation in the backward pass, so one that
only one side has is listed too.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby, islice

from parity._core.conventions import MATRIX_PRODUCTS
from parity._core.program import LOOKUPS, Node, Step
from parity._origin.silent_lines import Line, is_assignment, silent_definitions
from parity._origin.values import Trace
from parity._report import Site

_MAX_LINES = 4
_MAX_LINE_GAP = 4  # a line that runs no operation is a suspect only between operations this close
_MAX_NEARBY = (
    64  # operations behind the first that differs, in which a mask may have hidden too much
)
_MASKING = ("select_n", "where", "masked_fill")

OrderedLine = tuple[Line, float]  # a line and its position in the program


class Walk:
    """One side's backward walk through its program. Operations are identified by their index.

    After a harmless difference, such as scaling before or after a product, the two sides meet again
    at a value that both have. The walk stops there, so it never reaches that difference.

    Args:
        stops: The nodes at which the other side was given this side's values.

    Attributes:
        behind: The nodes that the walk has reached.
        unmatched: The arithmetic operations whose results the other side lacks, the farthest from
            the outputs first.
    """

    def __init__(
        self,
        trace: Trace,
        results: Collection[Node],
        tolerance: float,
        stops: Collection[Node] = (),
    ) -> None:
        self._trace, self._results, self._tolerance = trace, results, tolerance
        self._steps, self._stops = trace.program.steps, stops
        self.unmatched, self.behind = self._unmatched_before(results, live=True)

    @property
    def first(self) -> Step | None:
        return self._steps[self.unmatched[0]] if self.unmatched else None

    @property
    def distance(self) -> float:
        """The distance of the first unmatched operation's results from the other side's numbers."""
        nodes = self.first.outputs if self.first else ()
        return max((self._trace.distance(node) or 0.0 for node in nodes), default=0.0)

    @property
    def line_before(self) -> Line | None:
        """The line of the last arithmetic on the data before the first operation that differs."""
        leading = self._leading_to(self.first.inputs if self.first else ())
        lines = self._lines(i for i in leading if self._steps[i].kind == "arithmetic")
        return lines[0][0] if lines else None

    def site(self, name: str, stops: Iterable[Step] = ()) -> Site:
        stop = next(iter(stops), None)
        stopped = [stop.source.line[:2]] if stop and stop.source.line else []
        positions: dict[Line, float] = {}
        for line, position in self._ranked():
            if line not in stopped and len(positions) + len(stopped) < _MAX_LINES:
                positions.setdefault(line, position)
        last = next(iter(self._leading_to(self._results)), None)
        main = self.first or stop or (None if last is None else self._steps[last])
        if main is None:
            return Site(side=name)
        lines = [*sorted(positions, key=positions.__getitem__), *stopped]
        main_line = main.source.line and main.source.line[:2]
        operation = main.source.function or main.name
        return Site.at(
            name, lines, main_line if main_line in lines else None, operation, self._stack(main)
        )

    def _ranked(self) -> Iterator[OrderedLine]:
        """Yield the likeliest lines first. A wrong layout or mask shows only in later arithmetic."""
        starts = self._line_inputs(self.unmatched[0]) if self.unmatched else self._results
        leading = self._leading_to(starts)
        operands_around = [
            *starts,
            *(node for index in leading for node in self._steps[index].inputs),
        ]
        fixed = [node for node in operands_around if node not in self._trace.live]
        distinctive = [index for index in leading if not self._is_indistinct(self._steps[index])]
        after, before = self._lines(self.unmatched), self._lines(distinctive or leading)
        if not after:
            after, before = before[:1], before[1:]
        before = _other_than(before, after[:1])
        moves = (index for index in distinctive if self._steps[index].kind != "arithmetic")
        layouts = _other_than(self._lines(moves), after[:1] + before[:1])
        wrong_tables = self._unmatched_before(fixed, live=False)[0]
        tables = _other_than(self._lines(wrong_tables), after[:1])
        into_tables = (node for index in wrong_tables[:1] for node in self._steps[index].inputs)
        nearby = islice(self._back_from(starts, through=self._is_within_a_layer), _MAX_NEARBY)
        masked = (
            n for i in nearby if self._steps[i].name in _MASKING for n in self._steps[i].inputs
        )
        wrong_integers = self._wrong_integers([*operands_around, *into_tables, *masked])
        integers = _other_than(self._lines(wrong_integers), after[:1])
        masks = self._lines([*self._lookups(), *self._masks(operands_around)])
        masks = _other_than(masks, after[:1] + before[:1])
        last = (i for i in distinctive if self._steps[i].kind == "arithmetic")
        computed = _other_than(self._lines(last)[:1], after[:1] + before[:1])
        calls, returns, skipped = self._lines_between(distinctive)
        defined = silent_definitions(self.first.source.stack if self.first else (), self._lines_run)
        silent = [(line, self.unmatched[0] - 0.5) for line in defined]
        kinds = after, integers, integers[1:], tables, before, masks, layouts, skipped
        firsts = (kind[:1] for kind in (*kinds, silent, computed, calls, returns))
        return chain(*firsts, after[1:2], layouts[1:], before[1:], after[2:])

    def _line_inputs(self, first: int) -> list[Node]:
        """Return the inputs of all the operations in this one's source line, as for a fused layer."""
        stack = self._steps[first].source.stack

        def is_inside(step: Step) -> bool:
            return bool(stack) and step.source.stack == stack

        inside = self._back_from(self._steps[first].inputs, through=is_inside)
        indices = [first, *(index for index in inside if is_inside(self._steps[index]))]
        return [node for index in indices for node in self._steps[index].inputs]

    def _lines_between(
        self, leading: list[int]
    ) -> tuple[list[OrderedLine], list[OrderedLine], list[OrderedLine]]:
        """Return the lines between the last value that matches and the first operation that does not.

        They are the calls that are entered, where an argument may be wrong; the calls that return,
        where a term may be missing; and any assignment in between that runs no operation.
        """
        if self.first is None:
            return [], [], []
        here, position = self.first.source.stack, self.unmatched[0]
        stacks = (self._steps[index].source.stack for index in leading)
        there = next((stack for stack in stacks if stack and stack != here), ())
        pairs = enumerate(zip(here, there, strict=False))
        depth = next((at for at, (a, b) in pairs if a != b), min(len(there), len(here)))
        calls = [(frame[:2], position - 0.25) for frame in here[depth:-1] if frame.file]
        returns = [(frame[:2], position - 0.75) for frame in there[depth:-1][::-1] if frame.file]
        if depth == min(len(here), len(there)):
            return calls, returns, []
        between = range(here[depth].line - 1, there[depth].line, -1)
        passed = [(here[depth].file, number) for number in between if len(between) < _MAX_LINE_GAP]
        passed += [(there[-1].file, there[-1].line + 1)] if len(there) > depth + 1 else []
        skipped = [
            (line, position - 0.5)
            for line in passed
            if line not in self._lines_run and is_assignment(line)
        ]
        return calls, returns, skipped

    @cached_property
    def _lines_run(self) -> set[Line]:
        return {frame[:2] for step in self._steps for frame in step.source.stack}

    def _is_within_a_layer(self, step: Step) -> bool:
        return step.name not in MATRIX_PRODUCTS and step.outputs[0] in self._trace.live

    def _is_unmatched(self, node: Node) -> bool | None:
        distance = self._trace.distance(node)
        return None if distance is None else distance > self._tolerance

    def _unmatched_before(
        self, results: Iterable[Node], *, live: bool
    ) -> tuple[list[int], Collection[Node]]:
        """Walk back through unmatched values. Sort by depth, since a port may hoist operations."""
        depths = {node: 0 for node in results if self._is_unmatched(node) is not False}
        unmatched = {}
        for index in reversed(range(len(self._steps))):
            step = self._steps[index]
            if reached := [node for node in step.outputs if node in depths]:
                depth = max(depths[node] for node in reached)
                if step.kind == "arithmetic" and any(map(self._is_unmatched, reached)):
                    unmatched[index] = depth = depth + 1
                for node in step.inputs:
                    leads_on = (node in self._trace.live) == live and node not in self._stops
                    if leads_on and self._is_unmatched(node) is not False:
                        depths[node] = max(depths.get(node, 0), depth)
        return sorted(unmatched, key=lambda index: (-unmatched[index], index)), depths.keys()

    def _wrong_integers(self, nodes: Iterable[Node]) -> list[int]:
        """Return the operations behind the masks and indices that the other side lacks, farthest first."""
        is_lone = self._trace.is_lone

        def is_wrong(step: Step) -> bool:
            return any(map(is_lone, step.outputs))

        wrong = (i for i in self._back_from(nodes, through=is_wrong) if is_wrong(self._steps[i]))
        found = (index for index in wrong if self._steps[index].kind != "view")
        # A range by itself is seldom wrong, and a fused operator on the other side shows none.
        return sorted(found, key=lambda index: (self._steps[index].name == "iota", index))

    def _leading_to(self, nodes: Iterable[Node]) -> list[int]:
        """Return the views and moves before `nodes` and the last matching arithmetic, nearest first."""
        live = self._trace.live
        found = []
        for index in self._back_from(nodes, through=lambda step: step.kind != "arithmetic"):
            step = self._steps[index]
            if step.outputs[0] in live or step.kind != "arithmetic":
                found.append(index)

        def rank(index: int) -> tuple[bool, bool, int]:
            node = self._steps[index].outputs[0]
            return not self._is_unmatched(node), node not in live, -index

        return sorted(found, key=rank)

    def _lookups(self) -> list[int]:
        """Return the table lookups that gave the first operation its fixed operands, nearest first."""
        operands = self.first.inputs if self.first else ()
        fixed = [node for node in operands if node not in self._trace.live]
        path = list(self._back_from(fixed, through=lambda step: step.kind != "arithmetic"))
        is_lookup = any(self._steps[index].name in LOOKUPS for index in path)
        return [index for index in path if is_lookup and self._steps[index].kind != "arithmetic"]

    def _masks(self, nodes: Iterable[Node]) -> list[int]:
        """Return the operations behind the masks and indices in `nodes`, which cannot be matched."""
        return [
            index
            for index in self._back_from(nodes, through=self._is_indistinct)
            if self._steps[index].kind == "arithmetic" and self._is_indistinct(self._steps[index])
        ]

    def _is_indistinct(self, step: Step) -> bool:
        """Return whether a step's result has no distinctive number. A view follows its input."""
        producers = self._trace.producers
        while step.kind in ("view", "cut") and step.inputs[0] in producers:
            step = self._steps[producers[step.inputs[0]]]
        return step.kind not in ("view", "cut") and self._is_unmatched(step.outputs[0]) is None

    def _back_from(self, nodes: Iterable[Node], through: Callable[[Step], bool]) -> Iterator[int]:
        waiting, seen = deque(nodes), set()
        while waiting:
            index = self._trace.producers.get(waiting.popleft())
            if index is not None and index not in seen:
                seen.add(index)
                yield index
                waiting += self._steps[index].inputs if through(self._steps[index]) else ()

    def _lines(self, indices: Iterable[int]) -> list[OrderedLine]:
        """Return the source lines of the operations, each once."""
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
            with_source = (other for other in self._steps if other.source.stack)
            visits = [
                any(other is step for other in run)
                for is_here, run in groupby(
                    with_source, lambda other: other.source.stack == source.stack
                )
                if is_here
            ]
            if len(visits) > 1 and True in visits:
                calls.append(f"visit {visits.index(True) + 1} of {len(visits)} to this line")
        return calls


def _other_than(lines: list[OrderedLine], taken: list[OrderedLine]) -> list[OrderedLine]:
    return [(line, position) for line, position in lines if line not in dict(taken)]
