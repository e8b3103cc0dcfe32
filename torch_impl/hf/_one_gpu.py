"""Keeps a Trainer on one GPU, where it would otherwise replicate the model with `DataParallel`."""

import warnings
from typing import Any


def use_one_gpu(args: Any) -> None:
    """Changes `TrainingArguments` as the Trainer itself does for a model that spans GPUs."""
    if args.n_gpu > 1:
        warnings.warn(
            f"Training uses one of {args.n_gpu} GPUs. To use all, launch with torchrun.",
            stacklevel=3,
        )
        args._n_gpu = 1
