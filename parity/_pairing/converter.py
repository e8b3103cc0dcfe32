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
        return self.port.with_arrays(self.converted({}))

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

    def state(self) -> dict[str, Array]:
        """The original's arrays that a checkpoint would hold, each under its first name."""
        original = self.original
        return {n: original.values(n) for n in original.arrays if n not in original.non_persistent}

    def in_float64(self, replaced: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Convert in float64, with these arrays replaced. Empty if the converter raises."""
        state = self.state() | dict(replaced or {})
        try:
            with jax_in_float64(), np.errstate(all="ignore"):
                wide = {name: widened(x) for name, x in state.items() if is_inexact(x)}
                return {name: widened(x) for name, x in self.converted(wide).items()}
        except Exception:
            return {}

    def converted(self, replaced: Mapping[str, Array]) -> dict[str, Array]:
        """The port's arrays for the original's state, with these arrays replaced."""
        port, arrays = self.port, self.state() | dict(replaced)
        aliases = self.original.aliases.items()
        state = {name: arrays[first].copy() for name, first in aliases if first in arrays}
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
