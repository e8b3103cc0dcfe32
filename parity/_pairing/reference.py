"""Runs the left model on random weights, and records how it uses them and every value it computes."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from parity._core.arrays import Array
from parity._core.conventions import MATRIX_PRODUCTS, USED_FIRST
from parity._core.program import LOOKUPS, Node, Program, Step, UntraceableError
from parity._core.values import (
    EXACT_RTOL,
    ROUNDED_RTOL,
    ValueIndex,
    non_integers,
    real_values,
    sample_of,
)
from parity._pairing.tracing import Traced
from parity._pairing.weights import Weight

_MAX_VALUES = 50_000_000
_MAX_DISTINCTIVE_SIZE = 200_000  # a larger tensor has nearly any number, to within `ROUNDED_RTOL`
_MATCH_FRACTION = 0.9  # the fraction of a sample that must match
_SAMPLE_SIZE = 256
_COMPARED_VALUES = 24  # only the largest values of a sample are compared
_SPARSEST = 1 / 64  # the share of the experts that a token goes to, at the least


class Reference:
    """Runs the left model's program, indexes its values, and records how it uses each weight.

    Attributes:
        weights: In the order of their first use.
        landmarks: The values at the cuts, and those that a matrix multiplies.
    """

    def __init__(self, left: Traced, weights: Mapping[str, Weight]) -> None:
        program, blocks = left.program, left.blocks
        nodes = {node: weights[name] for node, name in left.weights.items()}
        order = _order_of_use(program, nodes, blocks.live)
        self.weights, self.blocks = sorted(nodes.values(), key=order.__getitem__), blocks
        for weight in self.weights:
            weight.position = order[weight][0]
        self._products = [program.steps[index] for index in blocks.operands]
        outputs, routed = set(program.outputs.values()), _routed(left)
        kept = blocks.landmarks | outputs
        kept |= {node for step in self._products for node in step.inputs if node in blocks.live}
        kinds = {node: step.kind for step in program.steps for node in step.outputs}
        given = {**left.arguments, **{node: weight.values for node, weight in nodes.items()}}
        self._kept, count = dict(left.arguments), 0
        parts = {node: non_integers(real_values(x)) for node, x in left.arguments.items()}
        for node, value in program.run({n: partial(np.asarray, x) for n, x in given.items()}):
            if node in kept:
                self._kept[node] = value
            if node in blocks.live and kinds[node] != "view":
                parts[node] = non_integers(real_values(value))
                if (count := count + len(parts[node])) > _MAX_VALUES:
                    raise UntraceableError(
                        f"it computes more than {_MAX_VALUES:,} numbers; use a smaller input"
                    )
        self.landmarks = {
            node: self._kept[node]
            for node in blocks.landmarks
            if self._kept[node].dtype.kind == "f"
        }
        self._index = ValueIndex(list(parts.values()))
        self._routed = ValueIndex([parts[node] for node in routed & parts.keys()])
        self._outputs = ValueIndex([real_values(self._kept.get(node)) for node in outputs])
        # A bias added to zeros would match in any slot, so the biases' own values are ignored.
        vectors = [w.values.ravel() for w in self.weights if w.values.squeeze().ndim < 2]
        self._biases = np.sort(np.concatenate([[np.inf], *vectors]))
        self._cache: dict[int, tuple[bool | None, bool | None]] = {}

    def has(self, value: Array, *, in_part: bool = True) -> bool | None:
        """Return whether the left model computed these numbers too, or None if none is distinctive.

        With `in_part`, it is enough that its experts computed some of them.
        """
        sample = sample_of(real_values(value), _SAMPLE_SIZE)
        # Backtracking meets the same values many times, so the answers are cached.
        if (key := hash(sample.tobytes())) not in self._cache:
            sample = self._distinctive(sample)
            whole = _has_all(self._index, sample)
            may_be_part = whole is False and len(self._routed.sizes)
            self._cache[key] = whole, self._has_routed(sample) if may_be_part else whole
        return self._cache[key][in_part]

    def returns(self, outputs: Sequence[Array]) -> bool:
        """Whether these are all the left model's outputs."""
        values = list(map(real_values, outputs))
        matches = (_has_all(self._outputs, self._distinctive(sample_of(x))) for x in values)
        return sum(map(len, values)) == self._outputs.sizes.sum() and False not in matches

    def operand_with(self, sums: Array) -> Array | None:
        """What a product multiplies that has these `row_sums`, or a part of them, as for one expert."""
        theirs = non_integers(real_values(sums))
        index = ValueIndex([theirs])
        for step in self._products:
            values = [self._kept.get(node) for node in step.inputs]
            ours = non_integers(real_values(row_sums(self.blocks.program, step, values)))
            if _has_all(ValueIndex([ours]), sample_of(theirs)) or _has_all(index, sample_of(ours)):
                return next(value for value in values if value is not None)
        return None

    def _distinctive(self, sample: Array) -> Array:
        sample = np.unique(non_integers(sample))
        return np.asarray(sample[self._biases[self._biases.searchsorted(sample)] != sample])

    def _has_routed(self, sample: Array) -> bool:
        """A port may run every expert on every token, of which the left model computes only some."""

        def hits(numbers: Array, rtol: float) -> int:
            return int(np.count_nonzero(self._routed.gaps(numbers) <= rtol * np.abs(numbers)))

        if hits(sample, EXACT_RTOL) >= max(_SPARSEST * len(sample), 4):
            return True
        others = np.outer(sample, 1 + 64 * ROUNDED_RTOL * np.arange(1, 5)).ravel()
        by_chance = hits(others, ROUNDED_RTOL) / 4
        return bool(hits(sample, ROUNDED_RTOL) >= by_chance + 6 * (by_chance + 2) ** 0.5)


def row_sums(program: Program, step: Step, values: Sequence[Array | None]) -> Array:
    """A product with ones for its weights, which are None. No order of the features changes it."""
    factors = range(len(values))[MATRIX_PRODUCTS[step.name]]
    arrays = [
        np.full(program.shapes[node], float(at in factors)) if x is None else x
        for at, (node, x) in enumerate(zip(step.inputs, values, strict=True))
    ]
    try:
        return np.asarray(step.compute(*arrays)[0])
    except Exception:  # it takes more than weights, such as fixed sizes of groups
        return np.empty(0)


def _has_all(index: ValueIndex, sample: Array) -> bool | None:
    sample = sample[np.abs(sample).argsort()[-_COMPARED_VALUES:]]
    if not len(sample):
        return None
    errors, enough = index.gaps(sample) / np.abs(sample), _MATCH_FRACTION * len(sample)
    if np.count_nonzero(errors <= EXACT_RTOL) >= enough:
        return True
    if np.count_nonzero(errors <= ROUNDED_RTOL) < enough:
        return False
    # With a looser tolerance, chance is ruled out by requiring matches within one tensor.
    counts = index.counts(sample, ROUNDED_RTOL)[index.sizes < _MAX_DISTINCTIVE_SIZE]
    return bool((counts >= max(enough, 4)).any())


def _routed(left: Traced) -> set[Node]:
    """What experts compute from the rows that a router chose, up to the end of their block."""
    program, rows, routed = left.program, set[Node](), set[Node]()
    chosen = program.descendants(program.choices(left.weights))
    for step in program.steps:
        within = [node for node in step.outputs if not left.blocks.cuts.get(node)]
        is_start = step.name in LOOKUPS and not chosen.isdisjoint(step.inputs[1:])
        if is_start or not rows.isdisjoint(step.inputs):
            rows.update(within)
            if step.name in MATRIX_PRODUCTS or not routed.isdisjoint(step.inputs):
                routed.update(within)
    return routed


def _order_of_use(
    program: Program, nodes: Mapping[Node, Weight], live: set[Node]
) -> dict[Weight, tuple[int, ...]]:
    """Return a sort key for each weight by first use, and set the flags that its uses imply."""
    reached, views = program.ancestors(program.outputs.values()), dict(nodes)
    order: dict[Weight, tuple[int, ...]] = {}
    multiplied = set()
    for index, step in enumerate(program.steps):
        for position, node in enumerate(step.inputs):
            if (weight := views.get(node)) is None or step.kind == "extra":
                continue
            if step.kind in ("view", "cut"):
                views |= dict.fromkeys(step.outputs, weight)
                continue
            is_early = position in USED_FIRST.get(step.name, ())
            order.setdefault(weight, (index, not is_early, position))
            weight.is_table |= step.name in LOOKUPS and position == 0 and weight.values.ndim < 3
            weight.is_transformed |= step.kind == "arithmetic" and live.isdisjoint(step.inputs)
            if step.name in MATRIX_PRODUCTS:
                multiplied.add(weight)
    for node, weight in nodes.items():
        weight.is_reached = node in reached
        weight.is_tied |= weight.is_table and weight in multiplied
    return {weight: order.get(weight, (len(program.steps),)) for weight in nodes.values()}
