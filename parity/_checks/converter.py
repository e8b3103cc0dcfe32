"""Runs the user's own converter, and checks what it returns."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from parity._core.arrays import Array, is_inexact, to_numpy, widened
from parity._models.model import Model
from parity._pairing.by_execution import values_of
from parity._pairing.by_name import some


@dataclass(frozen=True)
class Converter:
    """From the original's state dict to the port's arrays."""

    original: Model
    port: Model
    function: Callable[[dict[str, Any]], Any]

    def load(self) -> None:
        """An array that the converter leaves out keeps the port's values."""
        self.port.hold(self._run(lambda _, array: array.copy()))

    def wide(self, moves: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """What it makes of the weights in float64, each plus its move. Empty if it then raises."""

        def widen(name: str, array: Array) -> Array:
            return (
                widened(array) + (moves or {}).get(name, 0) if is_inexact(array) else array.copy()
            )

        jax = sys.modules.get("jax")
        try:
            with jax.enable_x64(True) if jax else nullcontext():
                return {name: widened(to_numpy(x)) for name, x in self._run(widen).items()}
        except Exception:
            return {}

    def _run(self, prepare: Callable[[str, Array], Array]) -> dict[str, Any]:
        original, port = self.original, self.port
        aliases = {
            n: first for n, first in original.aliases.items() if first not in original.derived
        }
        result = self.function({n: prepare(x, values_of(original, x)) for n, x in aliases.items()})
        arrays = {} if result is None else port.converted(result)
        if not arrays:
            raise ValueError(
                f"the converter returned a {type(result).__name__} with no arrays in it"
            )
        if strays := [name for name in arrays if name not in port.arrays]:
            raise ValueError(
                f"the converter returned {some(strays, 6)}, which the port lacks; "
                f"its arrays are {some(list(port.arrays), 6)}"
            )
        for name, array in arrays.items():
            if (shape := list(array.shape)) != (wanted := list(port.arrays[name].shape)):
                cause = "; it is likely untransposed" if shape[::-1] == wanted else ""
                raise ValueError(
                    f"the converter gave {name} the shape {shape}, not {wanted}{cause}"
                )
        # A converter may fill one module again and again.
        return {name: to_numpy(array) for name, array in arrays.items()}
