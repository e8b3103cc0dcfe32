"""Likely causes of a mismatch. Each is given on evidence, and comes with its fix."""

from collections.abc import Callable, Mapping
from typing import Any

from parity._arrays import Array
from parity._hints.settings import from_settings
from parity._hints.shapes import from_shape

KINK = (
    "The sides agree just beside these inputs, so this is likely a kink, where each framework picks "
    "its own gradient. For torch's choice write abs as `x * jnp.sign(x)` and a norm as "
    "`optax.safe_norm(x, 0.0)`; spell out ties and the edges of a clip with `jnp.where`."
)

_INT32 = "Likely int32 labels, which torch refuses. Pass them as int64."

EXCEPTION_HINTS = {
    "Long or Byte, but got Int": _INT32,
    "Long but found Int": _INT32,  # torch 2.11
    "<class 'torch.Tensor'>": 'Likely a JAX function run as torch: put it second, or pass framework="jax".',
}


def from_rewrites(run_torch: Callable[[], Mapping[Any, Array]], target: Mapping[Any, Array]) -> str:
    """The conventions that, tried on the torch side, bring its results to JAX's `target`."""
    from parity._hints.trials import find_traps  # imports torch

    return " ".join(find_traps(run_torch, target))


__all__ = ["EXCEPTION_HINTS", "KINK", "from_rewrites", "from_settings", "from_shape"]
