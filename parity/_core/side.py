"""What the harness needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array, Precision, is_array, is_inexact, to_numpy
from parity._core.inputs import Inputs
from parity._core.pytrees import KeyPath

# Given the floating outputs, one set of cotangents for each backward pass.
Cotangents = Callable[[Mapping[KeyPath, Array]], list[dict[KeyPath, Array]]]


class Evaluation(NamedTuple):
    """Outputs, and each variable's gradients with one leading row for each cotangent.

    Complex gradients follow torch's convention: the direction of steepest ascent.
    """

    outputs: dict[KeyPath, Array]
    gradients: dict[KeyPath, Array]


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
        self, inputs: Inputs, arrays: Mapping[KeyPath, Any], cotangent: Mapping[KeyPath, Any]
    ) -> dict[KeyPath, Any]:
        """The variables' gradients as the framework's own arrays, themselves differentiable."""


def export_outputs(outputs: Mapping[KeyPath, Any]) -> dict[KeyPath, Array]:
    for path, leaf in outputs.items():
        if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(
                f"{path.name} is a {type(leaf).__name__}; return arrays or numbers, "
                "in tuples, lists, dicts or dataclasses"
            )
    return {path: to_numpy(leaf) for path, leaf in outputs.items()}


def draw_for(
    outputs: Mapping[KeyPath, Array], cotangents: Cotangents
) -> list[dict[KeyPath, Array]]:
    return cotangents({path: array for path, array in outputs.items() if is_inexact(array)})


def stack_passes(passes: list[dict[KeyPath, Array]]) -> dict[KeyPath, Array]:
    return {path: np.stack([one.pop(path) for one in passes]) for path in list(passes[0])}
