"""Ranks the lines of a kernel, whose intermediates mostly have no counterpart even when it is right.

There are three kinds of evidence.

- A load or store that does not cover its argument has a wrong mask, pointer, loop or grid.
- If scaling one operation's result would remove the whole error, a factor is wrong near it.
- A value is at least as right as anything computed from it, as a running sum is if the final one
  matches. So each gets the largest share of matching numbers from there on, and a fault lies where
  that share drops.
"""

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from parity._core.arrays import Array, finite_or_zero, norm
from parity._core.definitions import Line, definitions
from parity._core.kernels import GRID
from parity._core.program import Frame, Node, Step
from parity._core.values import real_values
from parity._origin.values import Trace
from parity._origin.walk import OrderedLine, Walk

_COPY = re.compile(r"\s*\w+ = [A-Za-z_]\w*\s*")
_NEARBY = 48  # operations before the drop, among which a load or a mask is suspected
_MAX_REPLAYED = 300_000  # operations in all, which take some seconds
_NUDGE, _PARALLEL = 1e-6, 0.9999  # a factor's change, and the cosine of its effect with the error
_SELECTIONS = ("where", "select_n", "load", "gather")
_GATHERING = ("sum", "dot", "reduce_sum", "dot_general", "atomic")  # one wrong lane spoils them
_ALLOCATIONS = ("empty", "new_empty", "fill_")
_WRITES = ("store", "atomic", "scatter", "dynamic_update_slice")


def walk_of(trace: Trace, wanted: Mapping[Node, Array], tolerance: float) -> Walk:
    """A walk that knows kernels, if the sides diverge inside one.

    Args:
        wanted: The other side's values for the results that differ.
    """
    if any(map(_is_in_a_kernel, trace.program.steps)):
        walk = KernelWalk(trace, wanted, tolerance)
        if walk.first is None or _is_in_a_kernel(walk.first):
            return walk
    return Walk(trace, list(wanted), tolerance)


class KernelWalk(Walk):
    def __init__(self, trace: Trace, wanted: Mapping[Node, Array], tolerance: float) -> None:
        super().__init__(trace, list(wanted), tolerance)
        self._wanted, self._rightness = wanted, self._rightness_of_nodes()
        by_line, drops = Counter[Frame | None](), self._drops()
        for index, drop in drops.items():
            by_line[self._steps[index].source.line] += drop  # type: ignore[assignment]
        self.unmatched = sorted(
            drops, key=lambda i: (-by_line[self._steps[i].source.line], -drops[i], i)
        )

    def _rightness_of_nodes(self) -> dict[Node, float]:
        rightness = dict.fromkeys(self._results, 0.0)
        for step in reversed(self._steps):
            if reached := [node for node in step.outputs if node in rightness]:
                own = [self._trace.share(node, self._tolerance) for node in reached]
                is_own = step.kind == "arithmetic" and step.name != "atomic"
                best = max(*(rightness[node] for node in reached), *(own if is_own else [0]))
                rightness |= dict.fromkeys(reached, best)
                rightness |= {node: max(best, rightness.get(node, 0)) for node in step.inputs}
        return rightness

    def _drops(self) -> dict[int, float]:
        """For each operation, how much less right its result is than its operands."""
        passed_on: dict[Node, float] = {}
        drops = {}
        for index, step in enumerate(self._steps):
            before = after = min((passed_on.get(node, 1) for node in step.inputs), default=1)
            if self._computes(step):
                after = min(self._rightness.get(node, 1) for node in step.outputs)
            passed_on |= dict.fromkeys(step.outputs, after)
            if before > after:
                drops[index] = before - after
        return drops

    def _ranked(self) -> Iterator[OrderedLine]:
        dropping = [line for line, _ in self._lines(self.unmatched)]
        nearby = self._steps_before(self.first.inputs if self.first else self._results)
        selections = dict.fromkeys(s.source.line for s in nearby if s.name in _SELECTIONS)
        indexing = _interleaved(map(self._behind, selections))
        writes = (s for s in self._steps_before(self._results) if s.name in _WRITES)
        stored = self._behind(next((step.source.line for step in writes), None))
        own = self._behind(self.first.source.line if self.first else None)
        # A line that only passes a value on runs no operation, but may lack one.
        copies = [line for line in own + stored if _COPY.fullmatch(linecache.getline(*line))]

        if accesses := self._trace.program.partial_accesses:
            order = [dropping[:1], self._around(accesses[0])]
        elif self._factors:
            order = [self._factors[:3], dropping[:1], self._factors]
        elif self.first and self.first.name in _GATHERING:
            order = [dropping[:1], copies[:1], indexing[:2], dropping[1:2]]
        else:
            order = [dropping[:2], copies[:1], indexing[:1], stored[1:2]]
        return ((line, line[1]) for line in chain(*order, dropping, indexing, own, stored))

    def _around(self, access: Sequence[Frame]) -> list[Line]:
        """The lines that decide which elements a load or store takes."""
        own, behind = access[-1][:2], self._behind(access[-1])[1:]
        loops = [line for line in behind if linecache.getline(*line).lstrip().startswith("for ")]
        launch = [line for line in self._behind(access[0])[1:] if _sets_the_grid(line, access[0])]
        return [*behind[:1], *loops[:1], *behind[1:2], *(launch or [access[0][:2]]), own, *behind]

    @cached_property
    def _factors(self) -> list[Line]:
        """The lines at which another factor would remove the error. Those with a constant are first."""
        program, sites = self._trace.program, defaultdict[Any, list[int]](list)
        for index, step in reversed(list(enumerate(self._steps))):
            is_suspect = self._rightness.get(step.outputs[0], 1) < 1 and self._computes(step)
            if is_suspect and step.source.line and step.name != "atomic":
                has_constant = step.name[:3] in ("mul", "div") and not self._data.issuperset(
                    step.inputs
                )
                sites[step.source.line[:2], step.name, has_constant].append(index)
        ours = _joined(self._trace.results[node] for node in self._wanted)
        if len(theirs := _joined(self._wanted.values())) != len(ours):
            return []
        error, found = theirs - ours, []
        for site, indices in islice(sites.items(), _MAX_REPLAYED // len(self._steps)):
            steps = list(self._steps)
            for index in indices:
                steps[index] = steps[index]._replace(compute=partial(_nudged, steps[index].compute))
            values = {
                n: x
                for n, x in replace(program, steps=steps).run(self._trace.given)
                if n in self._wanted
            }
            effect = _joined(values.get(n, self._trace.results[n]) for n in self._wanted) - ours
            if abs(effect @ error) > _PARALLEL * norm(effect) * norm(error):
                found.append(site)
        lines = [line for line, *_ in found]
        scaled = [line for line, _, has_constant in found if has_constant]
        return [*dict.fromkeys([*scaled[:2], *lines[:1], *lines[-1:], *lines])]

    def _computes(self, step: Step) -> bool:
        is_data = step.outputs[0] in self._data and not step.name.startswith(_ALLOCATIONS)
        return is_data and step.kind == "arithmetic" and not self._is_indistinct(step)

    def _steps_before(self, nodes: Iterable[Node]) -> list[Step]:
        found = islice(self._back_from(nodes, through=lambda _: True), _NEARBY)
        return [self._steps[index] for index in found if _is_in_a_kernel(self._steps[index])]

    def _behind(self, frame: Frame | None) -> list[Line]:
        """The line, and those that compute its masks, pointers and constants."""
        return [frame[:2], *definitions(frame, self._lines_of_data)] if frame else []

    @cached_property
    def _data(self) -> set[Node]:
        program = self._trace.program
        return program.descendants([*program.inputs.values(), *program.cotangents.values()])

    @cached_property
    def _lines_of_data(self) -> set[Line]:
        steps = (s for s in self._steps if s.outputs[0] in self._data and s.kind != "view")
        return {step.source.line[:2] for step in steps if step.source.line}


def _is_in_a_kernel(step: Step) -> bool:
    return any(frame.function == GRID for frame in step.source.stack)


def _sets_the_grid(line: Line, launch: Frame) -> bool:
    name = linecache.getline(*line).partition("=")[0].strip()
    return f"[{name}]" in linecache.getline(*launch[:2])


def _interleaved(lists: Iterable[list[Line]]) -> list[Line]:
    """The first two lines of the first list, then of the next, and then the rest."""
    lists = list(lists)
    return [*dict.fromkeys(chain(*(lines[:2] for lines in lists), *lists))]


def _nudged(compute: Callable[..., Sequence[Any]], *arrays: Any) -> list[Any]:
    return [np.asarray(result * (1 + _NUDGE)) for result in compute(*arrays)]


def _joined(arrays: Iterable[Array]) -> Array:
    return finite_or_zero(np.concatenate([real_values(np.ascontiguousarray(x)) for x in arrays]))
