"""Cuts a model's program into blocks, so that each can start from the other model's value.

A fault then spoils one block only. The cuts are the residual stream and, outside its branches, whatever
a matrix multiplies. Two models' cuts correspond by their values, since one faulty block leaves a value
close to what it should be.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from parity._core.arrays import Array, max_abs
from parity._core.conventions import MATRIX_PRODUCTS
from parity._core.program import Node, Program, Step

_SUMS = ("add", "add_")
_CANDIDATES = 4  # a faulty block may lack a cut or two, but not those of a whole layer
_CERTAIN = 0.999  # a correlation that no wrong layout has
_SAMPLE_SIZE = 4096
_MAX_AXES = 5  # whose orders are all tried


class Blocks:
    """The structure of one program.

    Attributes:
        live: The nodes that depend on the arguments.
        operands: For each step that multiplies by a matrix of weights, by index: what it multiplies.
        cuts: The nodes between blocks in order, and whether each is a residual stream.
    """

    def __init__(
        self, program: Program, arguments: Collection[Node], weights: Collection[Node]
    ) -> None:
        self.program, self.live = program, program.descendants(arguments)
        self.producers = {n: i for i, step in enumerate(program.steps) for n in step.outputs}
        self._users: dict[Node, list[Step]] = {}
        learned, reached = program.descendants(weights), program.ancestors(program.outputs.values())
        steps = {i: s for i, s in enumerate(program.steps) if not reached.isdisjoint(s.outputs)}
        self.operands: dict[int, Node] = {}
        self._depths: dict[Node, int] = {}
        sizes = np.zeros(len(program.steps) + 1, int)
        for index, step in steps.items():
            for node in step.inputs:
                self._users.setdefault(node, []).append(step)
            if step.name in MATRIX_PRODUCTS:
                factors = step.inputs[MATRIX_PRODUCTS[step.name]]
                ours = [node for node in factors if node in self.live]
                if len(ours) == 1 and any(n in learned and n not in ours for n in factors):
                    self.operands[index] = self.source(ours[0])
                    sizes[index + 1] = sum(
                        math.prod(program.shapes[n]) for n in {*factors} - {*ours}
                    )
            depth = max(map(self.depth, step.inputs), default=0) + (index in self.operands)
            self._depths |= dict.fromkeys(step.outputs, depth)
        self._used = sizes.cumsum()
        streams, inner = set[Node](), set[int]()
        for step in (step for step in steps.values() if step.name in _SUMS):
            terms = [self.source(node) for node in step.inputs if node in self.live]
            for skip, branch in itertools.permutations(terms, 2):
                if products := self._products_between(skip, branch):
                    inner |= products
                    streams |= {skip, *filter(self._is_complete_sum, step.outputs)}
        outer = {node for index, node in self.operands.items() if index not in inner}
        nodes = sorted((streams | outer) & learned & {*self.producers}, key=self.position)
        self.cuts = {node: node in streams for node in nodes}

    @property
    def landmarks(self) -> set[Node]:
        """The nodes whose values another model is likely to have as well."""
        return {*self.cuts, *self.operands.values()}

    def position(self, node: Node) -> int:
        return self.producers.get(node, -1)

    def depth(self, node: Node) -> int:
        """The most products with weights on any path to the node. No layout or order changes that."""
        return self._depths.get(node, 0)

    def progress(self, node: Node) -> Array:
        """How many weights have been multiplied when the node is computed, and its depth."""
        return np.array([self._used[self.position(node) + 1], self.depth(node)])

    def source(self, node: Node) -> Node:
        """The node that this one only rearranges."""
        shapes = self.program.shapes
        while node in self.producers:
            step = self.program.steps[self.producers[node]]
            if step.kind != "view" or math.prod(shapes[step.inputs[0]]) != math.prod(shapes[node]):
                break
            node = step.inputs[step.outputs.index(node) if len(step.outputs) > 1 else 0]
        return node

    def indices(self, node: Node, value: Array) -> Array:
        """Where each element of the tensor lies in the flattened node. In torch, that is a storage."""
        indices = np.arange(value.size).reshape(value.shape)
        for step in self._users.get(node, ()) if value.ndim == 1 else ():
            if (
                step.name == "view"
                and math.prod(self.program.shapes[step.outputs[0]]) == value.size
            ):
                return np.asarray(step.compute(indices.astype(value.dtype))[0], int)
        return indices

    def _products_between(self, skip: Node, branch: Node) -> set[int]:
        start, pending, behind = self.position(skip), [branch], set[int]()
        while pending:
            if (index := self.position(pending.pop())) > start and index not in behind:
                behind.add(index)
                pending += self.program.steps[index].inputs
        after, products = {skip}, set()
        for index in sorted(behind):
            if not after.isdisjoint((step := self.program.steps[index]).inputs):
                after.update(step.outputs)
                products |= {index} & self.operands.keys()
        return products

    def _is_complete_sum(self, node: Node) -> bool:
        """A sum that is only added to is a step on the way, which the other model may not take."""
        return any(
            any(map(self._is_complete_sum, step.outputs))
            if step.kind == "view"
            else step.name not in _SUMS
            for step in self._users.get(node, ())
        )


class Restart(NamedTuple):
    """The other model's node that corresponds to one of ours, and its value in our layout.

    It `is_credible` if the values are correlated, or else if its progress and a layout seen before say so.
    """

    node: Node
    value: Array
    correlation: float
    is_credible: bool


class Counterparts:
    """One model's values at its cuts and operands, for another model to follow in order.

    Attributes:
        position: The step of the last cut that the other model has reached.
    """

    def __init__(self, blocks: Blocks, values: Mapping[Node, Array]) -> None:
        self._blocks, self.position = blocks, -1
        self._values = {node: values[node] for node in sorted(values, key=blocks.position)}
        self._passed: set[Node] = set()
        self._layouts: dict[object, int] = {}  # by both shapes: the placement that has fitted
        self._lead = np.zeros(2, int)  # this model's progress less the other's, when they last met

    def same(self, value: Array, rtol: float) -> Node | None:
        """The node that holds these numbers, in any order."""
        scale, ordered = rtol * max_abs(value), None
        for node, other in self._values.items():
            if other.size == value.size > 0 and abs(other.max() - value.max()) <= scale:
                ordered = np.sort(value, axis=None) if ordered is None else ordered
                if max_abs(np.sort(other, axis=None) - ordered) <= scale:
                    return node
        return None

    def passing(self, node: Node, progress: Array) -> None:
        """The other model has reached this node, with its own `progress`."""
        self._passed.add(node)
        self._lead = self._blocks.progress(node) - progress
        if node in self._blocks.cuts:
            self.position = max(self.position, self._blocks.position(node))

    def nearest(
        self, blocks: Blocks, node: Node, value: Array, among: Collection[Node] | None = None
    ) -> Restart | None:
        """The value that `node` should most likely have. By default, one of the next of its kind."""
        ours, is_stream = blocks.indices(node, value), blocks.cuts.get(node, False)
        waiting = [
            other
            for other, x in self._values.items()
            if x.size == value.size
            and other not in self._passed
            and self.position < self._blocks.position(other)
        ]
        # A fault may change what is a cut, but seldom both the weights that are used and the depth.
        expected = blocks.progress(node) + self._lead
        fits = {other: tuple(self._blocks.progress(other) == expected) for other in self._values}
        operands = self._blocks.operands.values()
        waiting = [x for x in waiting if (self._blocks.cuts.get(x) if is_stream else x in operands)]
        closest = max(map(fits.__getitem__, waiting), default=None)
        waiting = [other for other in waiting if fits[other] == closest]
        given = (x for x in among or () if x in self._values and self._values[x].size == value.size)
        best: Restart | None = None
        for other in itertools.islice(waiting if among is None else given, _CANDIDATES):
            found = self._placed(other, value, ours, is_expected=any(fits[other]))
            if best is None or (found.is_credible and found.correlation > best.correlation):
                best = found
        return best

    def _placed(self, node: Node, value: Array, ours: Array, *, is_expected: bool) -> Restart:
        """In the layout that has fitted before, or else the plain one, unless another is clearly better."""
        target, least = self._values[node], _chance(value.size)
        theirs = self._blocks.indices(node, target)
        sample = np.random.default_rng(0).permutation(value.size)[:_SAMPLE_SIZE]
        found = [
            _correlation(value.flat[sample], target.flat[places[sample]])
            for places in _placements(ours, theirs)
        ] or [-1.0]
        known = self._layouts.get(shapes := (ours.shape, theirs.shape))
        number, best = known or 0, int(np.argmax(found))
        if found[best] > min(found[number] + least, _CERTAIN):
            number = best
        if found[number] > _CERTAIN:
            self._layouts[shapes] = number
        places = next(itertools.islice(_placements(ours, theirs), number, None), ours.ravel())
        placed = target.reshape(-1)[places].reshape(value.shape).astype(value.dtype)
        is_credible = found[number] > least or (is_expected and number == known)
        return Restart(node, placed, found[number], is_credible)


def _chance(size: int) -> float:
    """A correlation that unrelated arrays of this size do not reach."""
    return min(4 / min(size, _SAMPLE_SIZE) ** 0.5, 0.8)


def _placements(ours: Array, theirs: Array) -> Iterator[Array]:
    """For each order of either's axes: which of their elements each of ours takes."""
    ours, theirs = ours.squeeze(), theirs.squeeze()
    is_ours = ours.ndim > theirs.ndim
    finer = ours if is_ours else theirs
    orders = itertools.permutations(range(finer.ndim))
    for order in orders if finer.ndim <= _MAX_AXES else [tuple(range(finer.ndim))]:
        moved = finer.transpose(order)
        if ours.ndim != theirs.ndim or moved.shape == ours.shape or moved.shape == theirs.shape:
            places = np.empty(ours.size, int)
            places[(moved if is_ours else ours).ravel()] = (theirs if is_ours else moved).ravel()
            yield places


def _correlation(one: Array, other: Array) -> float:
    with np.errstate(all="ignore"):
        one, other = one - one.mean(), other - other.mean()
        return float(np.nan_to_num(one @ other / np.sqrt((one @ one) * (other @ other))))
