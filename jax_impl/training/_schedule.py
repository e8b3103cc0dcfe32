"""A warm-up followed by a decay."""

from typing import Any

import jax.numpy as jnp
import optax

from twinspec.checks import check_number
from twinspec.training import Decay, check_schedule


def warmup_decay(
    lr: float, *, steps: int, warmup: int = 0, decay: Decay = "cosine", floor: float = 0.0
) -> optax.Schedule:
    """Scales `lr` by `(t + 1) / warmup` at step `t`, and then from 1 down to `floor` at `steps`.

    Unlike optax's warm-ups, it wastes no step on a rate of 0.

    Example:
        >>> warmup_decay(1.0, steps=10, warmup=4)(0).item()
        0.25
    """
    check_number("lr", lr)
    check_schedule(steps, warmup, decay, floor)
    falling = {
        "cosine": optax.cosine_decay_schedule(lr, steps - warmup, floor),
        "linear": optax.linear_schedule(lr, lr * floor, steps - warmup),
        "constant": optax.constant_schedule(lr),
    }[decay]
    joined = optax.join_schedules(
        [lambda step: lr * (step + 1) / max(warmup, 1), falling], [warmup]
    )

    def rate(step: Any) -> Any:
        return joined(jnp.asarray(step, float))  # under x64, an int32 would make the rate float32

    return rate
