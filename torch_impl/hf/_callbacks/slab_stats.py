"""Sends `SlabAdamW`'s statistics to the loggers of `transformers.Trainer`."""

import functools
import math
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from torch_impl.hf._spreading import allow_ddp
from torch_impl.optim import SlabAdamW


class SlabStatsCallback(TrainerCallback):
    """Logs a `SlabAdamW`'s statistics at every logging step of a `transformers.Trainer`.

    The values of `StepStats.flatten()` go to the `on_log` of every integration in `report_to` and of
    your own callbacks. They are neither printed nor added to `log_history`. If the optimizer has
    `stats_every`, that chooses the steps instead; otherwise `logging_strategy` must be "steps". The
    gradient norms are those from before the Trainer's clipping.

    Args:
        trainer: The Trainer that this callback is added to. Its optimizer must be a `SlabAdamW`.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from torch_impl.hf import SlabStatsCallback
        >>> from torch_impl.optim import SlabAdamW
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> args = TrainingArguments("run", max_steps=2, logging_steps=2, disable_tqdm=True)
        >>> optimizer, rows = SlabAdamW(model), [{"input_ids": [3, 1, 4], "labels": [3, 1, 4]}]
        >>> trainer = Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None))
        >>> trainer.add_callback(SlabStatsCallback(trainer))
        >>> _ = trainer.train()
        {'loss': ...}
        >>> sorted({name.split("/")[0] for name in optimizer.last_stats.flatten()})
        ['grad_norm', 'update_ratio', 'update_ratio_l2', 'weight_norm']
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._clipping: Any = None  # by how much the latest gradient exceeded the limit

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Request statistics from the optimizer if this step will be logged."""
        optimizer, step = self._optimizer(), state.global_step + 1
        self._previous_stats = optimizer.last_stats
        is_due = args.logging_strategy == "steps" and step % state.logging_steps == 0
        if optimizer.stats_every is None and (is_due or (step == 1 and args.logging_first_step)):
            optimizer.request_stats()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Check that the optimizer is a `SlabAdamW`, and that some step will be logged."""
        if self._optimizer().stats_every is None and args.logging_strategy != "steps":
            raise ValueError('no step would log; set logging_strategy="steps", or stats_every')
        # The Trainer calls no callback between the backward pass and its clipping.
        accelerator = self._trainer.accelerator
        clip = functools.partial(type(accelerator).clip_grad_norm_, accelerator)

        def clip_and_record(parameters: Any, max_norm: float, *options: Any, **named: Any) -> Any:
            norm = clip(parameters, max_norm, *options, **named)
            if norm is not None and max_norm != math.inf:
                self._clipping = (norm + 1e-6) / max_norm
            return norm

        accelerator.clip_grad_norm_ = clip_and_record

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Keep an evaluation before `train()` from leaving the ranks without DDP."""
        allow_ddp(self._trainer)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Send any new statistics to the Trainer's other callbacks."""
        if (stats := self._optimizer().last_stats) is None or stats is self._previous_stats:
            return
        factor = 1 if self._clipping is None else max(1, float(self._clipping))
        stats = stats.with_grad_norms([factor * group.grad_norm for group in stats.groups.values()])
        self._optimizer().last_stats = stats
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
