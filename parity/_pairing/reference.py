"""Runs the left model on random weights, and records how it uses them and every value it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from parity._core.arrays import Array
from parity._core.conventions import USED_FIRST
from parity._core.program import LOOKUPS, Node, Program, UntraceableError
from parity._core.values import (
    EXACT_RTOL,
    ROUNDED_RTOL,
    ValueIndex,
    non_integers,
    real_values,
    sample_of,
)
from parity._models.model import InputAxis, Model
from parity._pairing.links import Addend, Part

_MAX_VALUES = 50_000_000
_MAX_DISTINCTIVE_SIZE = 200_000  # a larger tensor has nearly any number, to within `ROUNDED_RTOL`
_MATCH_FRACTION = 0.9  # the fraction of a sample that must match
_SAMPLE_SIZE = 256
_COMPARED_VALUES = 24  # only the largest values of a sample are compared


@dataclass(eq=False)
class Weight:
    """An array of the left model, with random values, since real ones have ties such as all ones.

    Attributes:
        rank: Its position in the order of first use.
        is_reached: Whether an output depends on it.
        is_table: Whether it is indexed, as an embedding is.
        is_tied: Whether the port may hold it twice.
        gates: The number of recurrent gates that are concatenated in it, or 0.
        taken: The parts that are paired so far. None stands for the whole array.
    """

    name: str
    values: Array
    input_axis: InputAxis
    rank: int = 0
    is_reached: bool = False
    is_table: bool = False
    is_tied: bool = False
    gates: int = 0
    addend: Addend | None = None
    taken: list[Part | None] = field(default_factory=list)

    @property
    def free(self) -> int:
        """The number of elements that are not paired yet."""
        sizes = (part.of(self.values).size if part else self.values.size for part in self.taken)
        return max(self.values.size - sum(sizes), 0)

    def has_free(self, part: Part | None) -> bool:
        if part is None:
            return not self.taken or self.is_tied
        return all(
            other
            and (other.axis, other.groups) == (part.axis, part.groups)
            and (other.stop <= part.start or part.stop <= other.start)
            for other in self.taken
        )


def random_weights(
    model: Model, arrays: Mapping[str, Array], *, merges_biases: bool
) -> dict[str, Weight]:
    """Randomize the weights. `merges_biases` zeroes a recurrent second bias where it is only added."""
    rng, learned = np.random.default_rng(0), {*model.parameters, *model.statistics}
    names = list(model.aliases.values())
    weights = {}
    for name, real in arrays.items():
        values = _random_like(real, rng) if name in learned else np.array(real, np.float64)
        weights[name] = Weight(name, values, model.input_axis(name), gates=model.gates(name))
        weights[name].is_tied = len(names) > len(arrays) and names.count(name) > 1
    if merges_biases:
        for name, (second, rows) in model.added_biases().items():
            weights[name].addend = Addend(second, rows)
            weights[second].values[:rows] = 0
            weights[second].taken.append(Part(0, 0, rows))
    return weights


def _random_like(real: Array, rng: np.random.Generator) -> Array:
    """Return random values on a scale that saturates no activation. A variance stays positive."""
    if real.squeeze().ndim >= 2:
        width = max(real.shape) if real.ndim == 2 else real.size / max(real.shape)
        return rng.normal(0, max(width, max(real.shape)) ** -0.5, real.shape)
    real = np.nan_to_num(real.astype(np.float64))
    if (real > 0).all():
        return np.asarray(real * rng.uniform(0.5, 1.5, real.shape))
    return np.asarray(real + rng.normal(0, 0.2, real.shape))


class Reference:
    """Runs the left model's program, indexes its values, and records how it uses each weight.

    Args:
        program: The left model's program.
        nodes: The weights, by node.
        arguments: The values of the other inputs.
    """

    def __init__(
        self, program: Program, nodes: Mapping[Node, Weight], arguments: Mapping[Node, Array]
    ) -> None:
        self.weights = sorted(nodes.values(), key=_order_of_use(program, nodes).__getitem__)
        for rank, weight in enumerate(self.weights):
            weight.rank = rank
        live = program.descendants(arguments)
        kinds = {node: step.kind for step in program.steps for node in step.outputs}
        given = {**arguments, **{node: weight.values for node, weight in nodes.items()}}
        parts, count = [np.empty(0)], 0
        for node, value in program.run({n: partial(np.asarray, x) for n, x in given.items()}):
            if node in live and kinds[node] != "view":
                parts.append(non_integers(real_values(value)))
                if (count := count + len(parts[-1])) > _MAX_VALUES:
                    raise UntraceableError(
                        f"it computes more than {_MAX_VALUES:,} numbers; use a smaller input"
                    )
        self._index = ValueIndex(parts)
        # A bias added to zeros would match in any slot, so the biases' own values are ignored.
        vectors = [w.values.ravel() for w in self.weights if w.values.squeeze().ndim < 2]
        self._biases = np.sort(np.concatenate([[np.inf], *vectors]))
        self._cache: dict[int, bool | None] = {}

    def has(self, value: Array) -> bool | None:
        """Return whether the left model computed these numbers too, or None if none is distinctive."""
        sample = sample_of(real_values(value), _SAMPLE_SIZE)
        # Backtracking meets the same values many times, so the answers are cached.
        if (key := hash(sample.tobytes())) not in self._cache:
            self._cache[key] = self._has_all(non_integers(sample))
        return self._cache[key]

    def _has_all(self, sample: Array) -> bool | None:
        sample = np.sort(sample)
        is_new = self._biases[self._biases.searchsorted(sample)] != sample
        is_new[1:] &= sample[1:] != sample[:-1]
        sample = sample[is_new]
        sample = sample[np.abs(sample).argsort()[-_COMPARED_VALUES:]]
        if not len(sample):
            return None
        errors, enough = self._index.gaps(sample) / np.abs(sample), _MATCH_FRACTION * len(sample)
        if np.count_nonzero(errors <= EXACT_RTOL) >= enough:
            return True
        if np.count_nonzero(errors <= ROUNDED_RTOL) < enough:
            return False
        # With a looser tolerance, chance is ruled out by requiring matches within one tensor.
        counts = self._index.counts(sample, ROUNDED_RTOL)[self._index.sizes < _MAX_DISTINCTIVE_SIZE]
        return bool((counts >= max(enough, 4)).any())


def _order_of_use(program: Program, nodes: Mapping[Node, Weight]) -> dict[Weight, tuple[int, ...]]:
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
            weight.is_table |= step.name in LOOKUPS and position == 0
            if step.name in ("mm", "addmm", "dot_general"):
                multiplied.add(weight)
    for node, weight in nodes.items():
        weight.is_reached = node in reached
        weight.is_tied |= weight.is_table and weight in multiplied
    return {weight: order.get(weight, (len(program.steps),)) for weight in nodes.values()}
