"""The left model's weights during a search: random values, and the parts that are paired so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from parity._core.arrays import Array
from parity._core.conventions import attention_role, gating_role
from parity._models.model import InputAxis, Model
from parity._pairing.arrangement import Arrangement, Regrouping
from parity._pairing.links import Addend, Part, Selection

_LEAST_SCALE = 0.3  # a layer scale of 1e-6 would hide its whole branch


@dataclass(eq=False)
class Weight:
    """An array of the left model, with random values, since real ones have ties such as all ones.

    Attributes:
        position: The step of its first use.
        is_reached: Whether an output depends on it.
        is_table: Whether it is indexed, as an embedding is.
        is_tied: Whether the port may hold it twice.
        is_transformed: Whether the model changes it before it meets the data, as in `1 + w`.
        is_statistic: Whether it is a norm's running estimate.
        is_spare: Whether it may stay unpaired, since a converter has placed it.
        gates: The number of recurrent gates that are concatenated in it, or 0.
        rotary: If the port pairs other features in its rotary embedding: `Regrouping.sizes`.
        taken: The parts that are paired so far. None stands for the whole array.
    """

    name: str
    values: Array
    input_axis: InputAxis
    position: int = 0
    is_reached: bool = False
    is_table: bool = False
    is_tied: bool = False
    is_transformed: bool = False
    is_statistic: bool = False
    is_spare: bool = False
    gates: int = 0
    addend: Addend | None = None
    rotary: tuple[int, int] | None = None
    taken: list[Selection | None] = field(default_factory=list)

    @property
    def free(self) -> int:
        """The number of elements that are not paired yet."""
        sizes = (part.of(self.values).size if part else self.values.size for part in self.taken)
        return max(self.values.size - sum(sizes), 0)

    @property
    def output_axis(self) -> int:
        return 0 if self.input_axis == "last" else max(self.values.ndim - 1, 0)

    def has_free(self, part: Selection | None) -> bool:
        if not isinstance(part, Part):
            return not self.taken or self.is_tied
        return all(isinstance(other, Part) and part.is_apart_from(other) for other in self.taken)

    def arranged(self, arrangement: Arrangement, part: Selection | None) -> Arrangement:
        """The arrangement, with the features of queries and keys in the port's rotary order."""
        if self.rotary and source_role(self.name, self.values.shape, part) in ("q", "k"):
            shape = arrangement.left_shape
            axis = self.output_axis
            if shape[axis] % (self.rotary[0] * self.rotary[1]) == 0:
                return arrangement._replace(regrouping=Regrouping(axis, self.rotary))
        return arrangement


def source_role(name: str, shape: tuple[int, ...], part: Selection | None) -> str:
    """Whether a weight, or this part of a fused one, is "q", "k", "v", "gate" or "up". Else ""."""
    role = attention_role(name) or gating_role(name)
    if role == "qkv" and isinstance(part, Part) and part.row is None:
        return (
            "q" if part.start == 0 else "v" if part.stop * part.groups == shape[part.axis] else "k"
        )
    if role == "gate_up" and isinstance(part, Part):
        is_half = 2 * part.shape_in(shape)[part.axis] == shape[part.axis + (part.row is not None)]
        return ("up" if part.start else "gate") if is_half else ""
    return "" if part or role in ("qkv", "gate_up") else role


def random_weights(
    model: Model, arrays: Mapping[str, Array], *, merges_biases: bool
) -> dict[str, Weight]:
    """Randomize the weights. `merges_biases` zeroes a recurrent second bias where it is only added."""
    rng, learned = np.random.default_rng(0), {*model.parameters, *model.statistics}
    names = list(model.aliases.values())
    weights = {}
    for name, real in arrays.items():
        is_random = name in learned or (real.ndim == 1 and not real.any())  # as a router's bias is
        values = random_like(real, rng) if is_random else np.array(real, np.float64)
        weights[name] = Weight(name, values, model.input_axis(name), gates=model.gates(name))
        weights[name].is_statistic = name in model.statistics
        weights[name].is_tied = len(names) > len(arrays) and names.count(name) > 1
    if merges_biases:
        for name, (second, rows) in model.added_biases().items():
            weights[name].addend = Addend(second, rows)
            weights[second].values[:rows] = 0
            weights[second].taken.append(Part(0, 0, rows))
    return weights


def random_like(real: Array, rng: np.random.Generator) -> Array:
    """Return random values on a scale that saturates no activation. A variance stays positive."""
    if real.squeeze().ndim >= 2:
        width = max(real.shape) if real.ndim == 2 else real.size / max(real.shape)
        return rng.normal(0, max(width, max(real.shape)) ** -0.5, real.shape)
    real = np.nan_to_num(real.astype(np.float64))
    if (real > 0).all():
        return np.asarray(real.clip(_LEAST_SCALE) * rng.uniform(0.5, 1.5, real.shape))
    return np.asarray(real + rng.normal(0, 0.2, real.shape))
