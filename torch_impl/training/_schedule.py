"""A warm-up followed by a decay."""

import math
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from twinspec.training import Decay, check_schedule


def warmup_decay(
    optimizer: Optimizer,
    *,
    steps: int,
    warmup: int = 0,
    decay: Decay = "cosine",
    floor: float = 0.0,
) -> LambdaLR:
    """Make a learning rate schedule with a linear warm-up followed by a decay.

    At step `t`, counted from 0, each group's initial learning rate is multiplied by

        (t + 1) / warmup                     if t < warmup
        floor + (1 - floor) * decay(p)       otherwise, with p = min(1, (t - warmup) / (steps - warmup))

    So the first step does not have a learning rate of 0.

    Args:
        optimizer: The optimizer to schedule.
        steps: The step at which the decay ends, counting the warm-up.
        warmup: The number of warm-up steps, less than `steps`.
        decay: "cosine" for `(1 + cos(pi * p)) / 2`, "linear" for `1 - p`, or "constant" for 1.
        floor: The final multiplier, from 0 to 1.

    Returns:
        A scheduler, to be stepped after each optimizer step.

    Examples:
        >>> import torch
        >>> from torch_impl.training import warmup_decay
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> scheduler = warmup_decay(optimizer, steps=4, warmup=2, decay="linear")
        >>> for _ in range(5):
        ...     print(scheduler.get_last_lr()[0], end=" ")
        ...     optimizer.step()
        ...     scheduler.step()
        0.5 1.0 1.0 0.5 0.0

    References:
        Loshchilov and Hutter, [SGDR: Stochastic Gradient Descent with Warm
        Restarts](https://arxiv.org/abs/1608.03983), 2017
    """
    check_schedule(steps, warmup, decay, floor)
    return LambdaLR(optimizer, partial(_factor, steps, warmup, decay, floor))


def _factor(steps: int, warmup: int, decay: Decay, floor: float, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    progress = min(1, (step - warmup) / (steps - warmup))
    remaining = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1,
    }[decay]
    return floor + (1 - floor) * remaining
