"""A warm-up followed by a decay."""

from typing import Any

import jax.numpy as jnp
import optax

from twinspec.checks import check_number
from twinspec.training import Decay, check_schedule


def warmup_decay(
    lr: float, *, steps: int, warmup: int = 0, decay: Decay = "cosine", floor: float = 0.0
) -> optax.Schedule:
    """Make a learning rate schedule with a linear warm-up followed by a decay.

    At step `t`, counted from 0, `lr` is multiplied by

        (t + 1) / warmup                     if t < warmup
        floor + (1 - floor) * decay(p)       otherwise, with p = min(1, (t - warmup) / (steps - warmup))

    So the first step does not have a learning rate of 0.

    Args:
        lr: The peak learning rate.
        steps: The step at which the decay ends, counting the warm-up.
        warmup: The number of warm-up steps, less than `steps`.
        decay: "cosine" for `(1 + cos(pi * p)) / 2`, "linear" for `1 - p`, or "constant" for 1.
        floor: The final multiplier, from 0 to 1.

    Returns:
        An optax schedule, which maps a step to its learning rate.

    Examples:
        >>> from jax_impl.training import warmup_decay
        >>> schedule = warmup_decay(1.0, steps=4, warmup=2, decay="linear")
        >>> [schedule(step).item() for step in range(5)]
        [0.5, 1.0, 1.0, 0.5, 0.0]

    References:
        Loshchilov and Hutter, [SGDR: Stochastic Gradient Descent with Warm
        Restarts](https://arxiv.org/abs/1608.03983), 2017
    """
    check_number("lr", lr)
    check_schedule(steps, warmup, decay, floor)
    decay_schedule = {
        "cosine": optax.cosine_decay_schedule(lr, steps - warmup, floor),
        "linear": optax.linear_schedule(lr, lr * floor, steps - warmup),
        "constant": optax.constant_schedule(lr),
    }[decay]
    joined = optax.join_schedules(
        [lambda step: lr * (step + 1) / max(warmup, 1), decay_schedule], [warmup]
    )

    def schedule(step: Any) -> Any:
        # Under x64, an int32 step would make the learning rate float32.
        return joined(jnp.asarray(step, float))

    return schedule
