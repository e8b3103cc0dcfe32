"""Hints from comparing the settings of two corresponding layers."""

import math
from typing import Any

from parity._hints.hint import Hint

FLOAT32_EPSILON = 2.0**-23  # what `eps=None` means in torch's RMSNorm, for float32 inputs


def epsilon_hint(ours: float | None, theirs: float, *, is_flax: bool = False) -> Hint:
    port = "the Flax layer" if is_flax else "the port"
    if ours is None:  # no value in the port alone can match it in both float32 and float64
        return Hint(
            "epsilon",
            f"Likely the norm's epsilon: `eps=None` in $ours follows the dtype, and $theirs has {theirs:g}.",
            f"Set it on both sides. To keep torch's float32 value, pass `eps={FLOAT32_EPSILON:g}` to "
            f"the torch layer and `epsilon={FLOAT32_EPSILON:g}` to {port}.",
        )
    return Hint(
        "epsilon",
        f"Likely the norm's epsilon: {ours:g} in $ours and {theirs:g} in $theirs.",
        f"Pass `epsilon={ours:g}` to the Flax layer."
        if is_flax
        else f"Use `epsilon={ours:g}` in JAX.",
    )


def momentum_hint(ours: float, theirs: float) -> Hint:
    """`ours` is in torch's convention, and `theirs` in Flax's."""
    return Hint(
        "momentum",
        f"Likely BatchNorm's momentum: $ours gives the new batch a weight of {ours:g}, and $theirs "
        f"gives it {1 - theirs:g}.",
        f"Flax's momentum is the weight of the old average, so pass `momentum={1 - ours:g}`.",
    )


def from_settings(ours: Any, theirs: Any, kind: str, *, train: bool) -> list[Hint]:
    """Hints for the layers' settings that explain a mismatch in an "output" or a "gradient"."""
    if kind == "gradient":
        index = getattr(ours, "padding_idx", None)
        if index is None or index == getattr(theirs, "padding_idx", None):
            return []
        text = f"Likely `padding_idx={index}`: $ours gives that row no gradient."
        return [
            Hint(
                "padding_idx",
                text,
                "Use `jnp.where` to apply `jax.lax.stop_gradient` to lookups of that row.",
            )
        ]
    hints = []
    first, second = (getattr(one, "eps", getattr(one, "epsilon", "")) for one in (ours, theirs))
    if isinstance(first, float | None) and isinstance(second, float) and first != second:
        is_flax = any(kind.__module__.startswith("flax.") for kind in type(theirs).__mro__[:2])
        hints.append(epsilon_hint(first, second, is_flax=is_flax and hasattr(theirs, "epsilon")))
    first, second = map(_weight_of_the_batch, (ours, theirs))
    if train and first is not None and second is not None and not math.isclose(first, second):
        hints.append(momentum_hint(first, 1 - second))
    return hints


def _weight_of_the_batch(layer: Any) -> float | None:
    momentum = getattr(layer, "momentum", None)
    if not isinstance(momentum, float):
        return None
    return 1 - momentum if hasattr(layer, "use_running_average") else momentum
