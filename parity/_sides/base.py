"""What the harness needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._arrays import Array, Precision, is_array, is_inexact, to_numpy
from parity._inputs import Inputs
from parity._nests import Place

# Given the floating outputs, one set of cotangents for each backward pass.
Cotangents = Callable[[Mapping[Place, Array]], list[dict[Place, Array]]]


class Evaluation(NamedTuple):
    """Outputs, and each variable's gradients with one leading row for each cotangent.

    Complex gradients follow torch's convention: the direction of steepest ascent.
    """

    outputs: dict[Place, Array]
    gradients: dict[Place, Array]


class Narrowing(NamedTuple):
    """An operation that rounded to less than float64 although the inputs were float64."""

    precision: Precision
    operation: str


class Side(ABC):
    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self.fn = fn
        self.name = name
        self.rounded_constants: list[Narrowing] = []  # tables that were computed before the call

    @abstractmethod
    def evaluate(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Evaluation:
        """Call the function once, with the framework's defaults set to suit the inputs' dtypes."""

    @abstractmethod
    def narrowings(self, inputs: Inputs, cotangents: Cotangents) -> list[Narrowing]:
        """The operations of the forward and backward pass that round below float64."""

    @abstractmethod
    def pullback(
        self, inputs: Inputs, arrays: Mapping[Place, Any], cotangent: Mapping[Place, Any]
    ) -> dict[Place, Any]:
        """The variables' gradients as the framework's own arrays, themselves differentiable."""


def export_outputs(outputs: Mapping[Place, Any]) -> dict[Place, Array]:
    for place, leaf in outputs.items():
        if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(
                f"{place.name} is a {type(leaf).__name__}; return arrays or numbers, "
                "in tuples, lists, dicts or dataclasses"
            )
    return {place: to_numpy(leaf) for place, leaf in outputs.items()}


def draw_for(outputs: Mapping[Place, Array], cotangents: Cotangents) -> list[dict[Place, Array]]:
    return cotangents({place: array for place, array in outputs.items() if is_inexact(array)})


def stack_passes(passes: list[dict[Place, Array]]) -> dict[Place, Array]:
    return {place: np.stack([one.pop(place) for one in passes]) for place in list(passes[0])}
