"""Measures how far each value of one program is from the numbers that another computes."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from parity._core.arrays import Array, norm, typical_magnitude
from parity._core.conventions import MATRIX_PRODUCTS
from parity._core.program import Node, Program
from parity._core.values import (
    ROUNDED_RTOL,
    RealValues,
    ValueIndex,
    non_integers,
    real_values,
    sample_of,
)

_MAX_INTEGERS = 1 << 20  # in an array whose histogram is taken
_LEAST_SHARE = (
    1 / 16
)  # of a product's numbers that match, if it is for more experts than were chosen
_CHUNK_SIZE = 1 << 22  # how many of the other side's numbers are sorted at a time


class Trace:
    """Samples of a program's values, and the distance of each from the other side's numbers.

    Attributes:
        live: The nodes that depend on `roots` or on `starts`, whose numbers are the other side's own.
        results: The complete outputs and gradients.
        count: How many of this side's numbers the other side's samples were compared with.
    """

    def __init__(
        self,
        program: Program,
        given: Mapping[Node, Callable[[], Any]],
        roots: Collection[Node],
        starts: Collection[Node] = (),
    ) -> None:
        self.program, self.given, self._roots = program, given, roots
        self.live = program.descendants([*roots, *starts])
        self.producers = {node: i for i, step in enumerate(program.steps) for node in step.outputs}
        self.results: dict[Node, Array] = {}
        self.count = 0
        self._samples: dict[Node, RealValues] = {}
        self._distances: dict[Node, float] = {}
        self._errors: dict[Node, Array] = {}  # of each sampled number
        self._with_nan: set[Node] = set()
        self._histograms: dict[Node, bytes] = {}
        self._lone: set[Node] = set()

    def sample(self) -> None:
        program = self.program
        wanted = {*program.outputs.values(), *program.gradients.values()}
        self.results = {node: self.given[node]() for node in wanted if node in self.given}
        self.results |= {
            node: program.constants[node] for node in wanted & program.constants.keys()
        }
        for node, value in program.run(self.given):
            if node in wanted:
                self.results[node] = value
            if histogram := _histogram(value):
                self._histograms[node] = histogram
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
        pending, size = [real_values(other.given[node]()) for node in other._roots], 0

        def flush() -> None:
            index = ValueIndex(list(map(non_integers, pending)))
            np.minimum(nearest, index.gaps(queries), nearest)
            other.count += int(index.sizes.sum())
            pending.clear()

        for node, value in other.program.run(other.given):
            if other._is_new(node):
                pending.append(real_values(value))
                if (size := size + len(pending[-1])) > _CHUNK_SIZE:
                    flush()
                    size = 0
        flush()
        errors, start = np.empty_like(nearest), 0
        errors[order] = nearest
        by_node = self._errors
        for node, sample in self._samples.items():
            scale = np.abs(sample) + typical_magnitude(sample)
            by_node[node] = np.sort(errors[start : start + len(sample)] / scale)
            start += len(sample)
        is_routed = bool(other.program.choices(other.program.inputs.values()))
        shares = self._shares_in_use(by_node, ROUNDED_RTOL * other.count) if is_routed else {}
        for node, found in by_node.items():
            self._distances[node] = float(found[int(shares.get(node, 1) * (len(found) - 1))])
        theirs = set(other._histograms.values())
        self._lone = {node for node, x in self._histograms.items() if x not in theirs}
        if not other._with_nan:
            self._distances |= dict.fromkeys(self._with_nan, math.inf)

    def distance(self, node: Node) -> float | None:
        """Return the largest relative distance from a sampled number to the other side's nearest.

        The result is None if the node has no distinctive number.
        """
        return self._distances.get(node)

    def share(self, node: Node, tolerance: float) -> float:
        """How much of a value the other side has too."""
        return float(np.mean(self._errors[node] <= tolerance)) if node in self._errors else 0.0

    def is_lone(self, node: Node) -> bool | None:
        """Whether the other side has nothing like this mask or these indices. None for any other node."""
        return node in self._lone if node in self._histograms else None

    def counterpart(self, values: RealValues) -> RealValues | None:
        """Return this side's value that is nearest to the sorted `values`, sorted too."""
        best, least = None, math.inf
        for node, value in self.program.run(self.given):
            if (
                node in self.live
                and self._is_new(node)
                and len(candidate := real_values(value)) == len(values)
            ):
                candidate = np.sort(candidate)
                if (error := norm(candidate - values)) < least:
                    best, least = candidate, error
        return best

    def _shares_in_use(self, errors: Mapping[Node, Array], chance: float) -> dict[Node, float]:
        """How much must match of each value that this side computes for every expert and every token.

        The other side computes only what its router chose. The first product shows how much that is.
        """
        shares: dict[Node, float] = {}
        partial = set[Node]()  # the values that do not match throughout
        for step in self.program.steps:
            data = [node for node in step.inputs if node in self.live]
            inherited = [shares[node] for node in data if node in shares]
            is_first = step.name in MATRIX_PRODUCTS and len(data) == 1 and partial.isdisjoint(data)
            for node in step.outputs:
                if node not in errors:
                    partial.update([node] * (not partial.isdisjoint(data)))
                    shares |= {node: min(inherited)} if inherited else {}
                elif (share := float(np.mean(errors[node] <= ROUNDED_RTOL))) < 1:
                    partial.add(node)
                    if is_first and share > max(_LEAST_SHARE, 4 * chance):
                        shares[node] = share / 2
                    elif inherited and (step.name != "add" or len(inherited) == len(data)):
                        shares[node] = min(inherited)  # as far as the residual stream
        return shares

    def _is_new(self, node: Node) -> bool:
        """Return whether a node can hold numbers that the weights and its own inputs do not."""
        kind = self.program.steps[self.producers[node]].kind
        return kind != "view" and (kind != "move" or node in self.live)

    def _is_part(self, node: Node) -> bool:
        step, shapes = self.program.steps[self.producers[node]], self.program.shapes
        return node in self.live and math.prod(shapes[node]) < math.prod(shapes[step.inputs[0]])


def _histogram(value: Any) -> bytes:
    """What an array of whole numbers keeps in any layout or broadcast. Empty if it is no such array.

    A mask may be flags or scores, of either polarity, so its two values are left out.
    """
    if not (isinstance(value, np.ndarray) and 1 < value.size <= _MAX_INTEGERS):
        return b""
    if value.dtype.kind not in "biu" and (
        value.dtype.kind != "f" or any((x != np.rint(x)).any() for x in (value.flat[:8], value))
    ):
        return b""
    values, counts = np.unique(value, return_counts=True)
    counts //= np.gcd.reduce(counts)
    if len(values) <= 2:
        return np.sort(counts).tobytes() * (len(values) == 2)
    return values.astype(float).tobytes() + counts.tobytes()
