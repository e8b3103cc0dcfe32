"""Measures how far each value of one program is from the numbers that another computes."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from parity._core.arrays import Array, norm, typical_magnitude
from parity._core.program import Node, Program
from parity._core.values import RealValues, ValueIndex, non_integers, real_values, sample_of

_CHUNK_SIZE = 1 << 22  # how many of the other side's numbers are sorted at a time


class Trace:
    """Samples of a program's values, and the distance of each from the other side's numbers.

    Attributes:
        live: The nodes that depend on `roots`.
        results: The complete outputs and gradients.
        count: How many of this side's numbers the other side's samples were compared with.
    """

    def __init__(
        self, program: Program, given: Mapping[Node, Callable[[], Any]], roots: Collection[Node]
    ) -> None:
        self.program, self._given, self._roots = program, given, roots
        self.live = program.descendants(roots)
        self.producers = {node: i for i, step in enumerate(program.steps) for node in step.outputs}
        self.results: dict[Node, Array] = {}
        self.count = 0
        self._samples: dict[Node, RealValues] = {}
        self._distances: dict[Node, float] = {}
        self._with_nan: set[Node] = set()

    def sample(self) -> None:
        program = self.program
        wanted = {*program.outputs.values(), *program.gradients.values()}
        self.results = {node: self._given[node]() for node in wanted if node in self._given}
        self.results |= {
            node: program.constants[node] for node in wanted & program.constants.keys()
        }
        for node, value in program.run(self._given):
            if node in wanted:
                self.results[node] = value
            if not (node in wanted or self._is_new(node) or self._is_part(node)):
                continue
            values = real_values(value)
            if np.isnan(values).any():
                self._with_nan.add(node)
            if len(values := non_integers(values)):
                self._samples[node] = np.append(sample_of(values), [values.min(), values.max()])

    def search(self, other: "Trace") -> None:
        """Run the other program again, and look for this one's samples among all its numbers."""
        wanted = np.concatenate([np.empty(0), *self._samples.values()])
        order = np.argsort(wanted)
        queries, nearest = wanted[order], np.full(len(wanted), np.inf)
        pending, size = [real_values(other._given[node]()) for node in other._roots], 0

        def flush() -> None:
            index = ValueIndex(list(map(non_integers, pending)))
            np.minimum(nearest, index.gaps(queries), nearest)
            other.count += int(index.sizes.sum())
            pending.clear()

        for node, value in other.program.run(other._given):
            if other._is_new(node):
                pending.append(real_values(value))
                if (size := size + len(pending[-1])) > _CHUNK_SIZE:
                    flush()
                    size = 0
        flush()
        errors, start = np.empty_like(nearest), 0
        errors[order] = nearest
        for node, sample in self._samples.items():
            scale = np.abs(sample) + typical_magnitude(sample)
            self._distances[node] = float((errors[start : start + len(sample)] / scale).max())
            start += len(sample)
        if not other._with_nan:
            self._distances |= dict.fromkeys(self._with_nan, math.inf)

    def distance(self, node: Node) -> float | None:
        """Return the largest relative distance from a sampled number to the other side's nearest.

        The result is None if the node has no distinctive number.
        """
        return self._distances.get(node)

    def counterpart(self, values: RealValues) -> RealValues | None:
        """Return this side's value that is nearest to the sorted `values`, sorted too."""
        best, least = None, math.inf
        for node, value in self.program.run(self._given):
            if (
                node in self.live
                and self._is_new(node)
                and len(candidate := real_values(value)) == len(values)
            ):
                candidate = np.sort(candidate)
                if (error := norm(candidate - values)) < least:
                    best, least = candidate, error
        return best

    def _is_new(self, node: Node) -> bool:
        """Return whether a node can hold numbers that the weights and its own inputs do not."""
        kind = self.program.steps[self.producers[node]].kind
        return kind != "view" and (kind != "move" or node in self.live)

    def _is_part(self, node: Node) -> bool:
        step, shapes = self.program.steps[self.producers[node]], self.program.shapes
        return node in self.live and math.prod(shapes[node]) < math.prod(shapes[step.inputs[0]])
