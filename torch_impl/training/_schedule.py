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
    """Scales the rate by `(t + 1) / warmup` at step `t`, and then from 1 down to `floor` at `steps`.

    Example:
        >>> import torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> warmup_decay(optimizer, steps=10, warmup=4).get_last_lr()
        [0.25]
    """
    check_schedule(steps, warmup, decay, floor)
    return LambdaLR(optimizer, partial(_factor, steps, warmup, decay, floor))


def _factor(steps: int, warmup: int, decay: Decay, floor: float, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    done = min(1, (step - warmup) / (steps - warmup))
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[decay]
    return floor + (1 - floor) * left
