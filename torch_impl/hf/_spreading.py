"""Settles how a Trainer spreads a model over GPUs and ranks, where its own choice would be wrong."""

import warnings
from typing import Any

from transformers import Trainer

# accelerate sets this when it prepares a model for an evaluation, and then never wraps it in DDP.
PREPARED = "_is_accelerate_prepared"


def use_one_gpu(args: Any) -> None:
    """Avoids `DataParallel`, as the Trainer itself does for a model that spans GPUs."""
    if args.n_gpu > 1:
        warnings.warn(
            f"Training uses one of {args.n_gpu} GPUs. To use all, launch with torchrun.",
            stacklevel=3,
        )
        args._n_gpu = 1


def allow_ddp(trainer: Trainer) -> None:
    """Lets the next `train()` wrap a model that has so far only been evaluated."""
    if trainer.accelerator.num_processes > 1 and trainer.model_wrapped is trainer.model:
        vars(trainer.model).pop(PREPARED, None)


class SpreadingTrainer(Trainer):
    """Trains on one GPU in each process, and under DDP if there are several processes."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        use_one_gpu(self.args)
        self._train_batch_size = self.args.train_batch_size

    def train(self, *args: Any, **options: Any) -> Any:
        """Train as `transformers.Trainer` does, also after an `evaluate()`."""
        allow_ddp(self)
        return super().train(*args, **options)
