"""Hints read from the settings of a torch layer and its Flax counterpart."""

import math
from typing import Any


def epsilon_hint(ours: float, theirs: float) -> str:
    return (
        f"Likely the norm's epsilon: {ours:g} in torch and {theirs:g} in JAX. "
        f"Pass `epsilon={ours:g}` to the Flax layer."
    )


def momentum_hint(ours: float, theirs: float) -> str:
    return (
        f"Likely BatchNorm's momentum: torch's {ours:g} weighs the new batch, and Flax's {theirs:g} "
        f"the old average. Pass `momentum={1 - ours:g}` to the Flax layer."
    )


def from_settings(torch_layer: Any, flax_layer: Any, kind: str) -> str:
    """The settings of two counterparts that explain a mismatch in an "output" or a "gradient"."""
    if kind == "gradient":
        if getattr(torch_layer, "padding_idx", None) is None:
            return ""
        return (
            f"Likely `padding_idx={torch_layer.padding_idx}`: torch gives that row no gradient. "
            "Use `jnp.where` to put `jax.lax.stop_gradient` on its lookups."
        )
    hints = []
    ours = getattr(torch_layer, "eps", None)
    theirs = getattr(flax_layer, "epsilon", None)
    if isinstance(ours, float) and isinstance(theirs, float) and ours != theirs:
        hints.append(epsilon_hint(ours, theirs))
    ours = getattr(torch_layer, "momentum", None) if torch_layer.training else None
    theirs = getattr(flax_layer, "momentum", None)
    if isinstance(ours, float) and isinstance(theirs, float) and not math.isclose(ours + theirs, 1):
        hints.append(momentum_hint(ours, theirs))
    return " ".join(hints)
