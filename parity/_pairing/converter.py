"""Runs the user's weight converter, and validates its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity._core.arrays import Array, epsilon, is_inexact, max_abs, precision_of, to_numpy, widened
from parity._frameworks import jax_in_float64
from parity._isolation.streams import running_checked_code
from parity._models.model import Model
from parity._pairing.by_name import join_names


@dataclass(frozen=True)
class Converter:
    """A user's function from the original's state dict to the port's arrays."""

    original: Model
    port: Model
    function: Callable[[dict[str, Any]], Any]

    def filled_port(self) -> Model:
        """The port with the converted arrays. Any that the converter omits keep their values."""
        return self.port.with_arrays(self._run(lambda _, array: array.copy()))

    def remainders(self, stored: Mapping[str, Array]) -> dict[str, Array]:
        """What these converted arrays lost by rounding to their dtype. A widened run adds it back."""
        remainders = {}
        for name, wide in self.in_float64().items():
            if name in stored and is_inexact(stored[name]):
                rest, dtype = wide - stored[name], stored[name].dtype
                if rest.any() and max_abs(rest) <= 16 * epsilon(
                    precision_of(stored[name])
                ) * max_abs(wide):
                    remainders[name] = np.asarray(rest, dtype)
        return remainders

    def in_float64(self, deltas: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Convert the weights in float64, after adding `deltas`. Empty if the converter raises."""

        def widen(name: str, array: Array) -> Array:
            return (
                widened(array) + (deltas or {}).get(name, 0) if is_inexact(array) else array.copy()
            )

        try:
            with jax_in_float64():
                return {name: widened(to_numpy(x)) for name, x in self._run(widen).items()}
        except Exception:
            return {}

    def _run(self, prepare: Callable[[str, Array], Array]) -> dict[str, Any]:
        original, port = self.original, self.port
        aliases = {
            n: first
            for n, first in original.aliases.items()
            if first not in original.non_persistent
        }
        state = {name: prepare(first, original.values(first)) for name, first in aliases.items()}
        with running_checked_code(watches=True):  # it may build a module, with random weights
            result = self.function(state)
        arrays = {} if result is None else port.converted(result)
        if not arrays:
            raise ValueError(
                f"the converter returned a {type(result).__name__} with no arrays in it"
            )
        if unknown := [name for name in arrays if name not in port.arrays]:
            raise ValueError(
                f"the converter returned {join_names(unknown, 6)}, which the port lacks; "
                f"its arrays are {join_names(list(port.arrays), 6)}"
            )
        for name, array in arrays.items():
            if (shape := list(array.shape)) != (expected := list(port.arrays[name].shape)):
                cause = "; it likely needs a transpose" if shape[::-1] == expected else ""
                raise ValueError(
                    f"the converter gave {name} the shape {shape}, not {expected}{cause}"
                )
        # Copied, since a converter may fill the same module on every call.
        return {name: to_numpy(array) for name, array in arrays.items()}
