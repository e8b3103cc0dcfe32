"""Hands slab statistics to the stock Trainer's loggers."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from torch_impl.optim import SlabAdamW


class SlabStatsCallback(TrainerCallback):
    """Logs a `SlabAdamW`'s statistics at every logging step of the given Trainer.

    They go to all that `report_to` names, and to your own callbacks, but are not printed. If the
    optimizer has `stats_every`, that decides the steps instead.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        optimizer, step = self._optimizer(), state.global_step + 1
        self._before = optimizer.last_stats
        is_due = args.logging_strategy == "steps" and step % state.logging_steps == 0
        if optimizer.stats_every is None and (is_due or (step == 1 and args.logging_first_step)):
            optimizer.request_stats()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._optimizer().stats_every is None and args.logging_strategy != "steps":
            raise ValueError('no step would log; set logging_strategy="steps", or stats_every')

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (stats := self._optimizer().last_stats) is None or stats is self._before:
            return
        for callback in self._trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                callback.on_log(args, state, control, logs=stats.flatten(), **given)

    def _optimizer(self) -> SlabAdamW:
        # Accelerate wraps it.
        optimizer = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        if not isinstance(optimizer, SlabAdamW):
            raise TypeError(
                f"the Trainer's optimizer is a {type(optimizer).__name__}; "
                "pass optimizers=(SlabAdamW(model), None)"
            )
        return optimizer
