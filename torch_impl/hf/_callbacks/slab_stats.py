"""Sends slab statistics to the loggers of `transformers.Trainer`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from torch_impl.hf._spreading import allow_ddp
from torch_impl.optim._watcher import StepWatcher
from twinspec.optim import BY_GROUP_AND_SLAB, GroupRules, StepStats, checked_kinds


class SlabStatsCallback(TrainerCallback):
    """Logs slab statistics at every logging step of a `transformers.Trainer`, for any optimizer.

    The values of `StepStats.flatten()` go to the `on_log` of every integration in `report_to` and of
    your own callbacks. They are neither printed nor added to `log_history`. If the optimizer has
    `stats_every`, that chooses the steps instead; otherwise `logging_strategy` must be "steps". The
    gradient norms are those from before the Trainer's clipping.

    Args:
        trainer: The Trainer that this callback is added to. Unless its optimizer is a `SlabAdamW`, a
            step that is logged holds a copy of the trained weights.
        by: Which of "group", "slab" and "role" to log. "role" gives totals over all slabs.
        rules: The rules that assign each parameter a slab and a role. A `SlabAdamW` has its own.

    Attributes:
        last_stats: The statistics that were last logged, or None.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from torch_impl.hf import SlabStatsCallback
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> args = TrainingArguments("run", max_steps=2, logging_steps=2, disable_tqdm=True)
        >>> trainer = Trainer(model, args, None, [{"input_ids": [3, 1, 4], "labels": [3, 1, 4]}])
        >>> trainer.add_callback(callback := SlabStatsCallback(trainer, by="role"))
        >>> _ = trainer.train()
        {'loss': ...}
        >>> list(callback.last_stats.roles)
        ['embedding', 'norm', 'attn', 'mlp', 'bias']
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        by: str | Sequence[str] = BY_GROUP_AND_SLAB,
        rules: GroupRules | None = None,
    ) -> None:
        self._trainer, self._by, self._rules = trainer, list(checked_kinds(by)), rules
        self.last_stats: StepStats | None = None
        self._clipping: Any = None  # by how much the latest gradient exceeded the limit

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Start to measure the optimizer's step, if it will be logged."""
        step = state.global_step + 1
        is_due = args.logging_strategy == "steps" and step % state.logging_steps == 0
        self._watcher.before_step(is_due or (step == 1 and args.logging_first_step))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Check that the gradients can be read, and that some step will be logged."""
        trainer: Any = self._trainer
        # Accelerate wraps the optimizer.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if trainer.is_deepspeed_enabled or (
            trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        ):
            raise ValueError("SlabStatsCallback cannot see the gradients under DeepSpeed or FSDP1")
        self._watcher = StepWatcher(trainer.model, optimizer, self._rules)
        if self._watcher.own_period is None and args.logging_strategy != "steps":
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
        if (stats := self._watcher.after_step()) is None:
            return
        factor = 1 if self._clipping is None else max(1, float(self._clipping))
        norms = [factor * group.grad_norm for group in stats.groups.values()]
        self.last_stats = self._watcher.with_grad_norms(stats, norms)
        for callback in self._trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                logs = self.last_stats.flatten(by=self._by)
                callback.on_log(args, state, control, logs=logs, **given)
