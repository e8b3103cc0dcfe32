"""Monitors a memory model's training under `transformers.Trainer`."""

import math
import re
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from torch_impl.hf._examples import Example
from torch_impl.hf._memory.audit import GradientMonitor, audit, outside_graph
from torch_impl.hf._memory.files import RECEIPT_FILE, write_receipt
from torch_impl.hf._memory.model import MemoryModel
from torch_impl.hf._memory.recall import evaluate_recall, group_by_source
from torch_impl.hf._spreading import use_one_gpu
from twinspec.checks import check_integer, check_number
from twinspec.files import read_json, write_json

_AUDITED_STEPS = 2  # at step 1 the gates are 0, so the weights behind them get no gradient
_COUNTS = ("tokens", "supervised_tokens")


class MemoryCallback(TrainerCallback):
    """Monitors a `MemoryModel`'s training, and evaluates its recall, under `transformers.Trainer`.

    The callback writes these files to the Trainer's `output_dir`:

    - `audit-1.json` and `audit-2.json`: which parameters got a gradient in the first two steps.
    - `progress.json`: the `progress` attribute, after each step.
    - `recall-N.json`: the result of `evaluate_recall`, at each evaluation. Its values also join the
      Trainer's metrics, under names such as `eval_recall_exact_match_correct`.
    - `checkpoint-N/memory_receipt.json`: a description and checksum of the checkpoint's weights.

    A non-finite loss or gradient raises `FloatingPointError` before the optimizer step. Under
    float16, a non-finite gradient alone is left to the gradient scaler.

    Args:
        recall: Held-out examples for `evaluate_recall`, from two or more sources.
        stop_at: Save a checkpoint and stop after this step. The learning rate schedule remains that
            of the whole run, so resuming gives the same result as not stopping.
        rest_ratio: After each step, sleep for this fraction of the step's duration.

    Attributes:
        progress: The step, the latest losses and recall, the token counts, timings and peak memory.
            Counts and losses are those of this rank.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from torch_impl.hf import Example, MemoryCallback, attach_memory, collate_examples
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
        >>> examples = [Example.answering([n, 1], [n + 20], [n, 1, n + 20]) for n in range(3, 11)]
        >>> args = TrainingArguments("run", max_steps=10, disable_tqdm=True, use_cpu=True)
        >>> callback = MemoryCallback(stop_at=2)
        >>> model = attach_memory(base)
        >>> _ = Trainer(model, args, collate_examples, examples, callbacks=[callback]).train()
        {'train_runtime': ...}
        >>> callback.progress["step"], callback.progress["supervised_tokens"]  # 8 labels per step
        (2, 16)
    """

    def __init__(
        self,
        recall: Sequence[Example] | None = None,
        *,
        stop_at: int | None = None,
        rest_ratio: float = 0.0,
    ) -> None:
        check_number("rest_ratio", rest_ratio)
        if stop_at is not None:
            check_integer("stop_at", stop_at, 1)
        if recall is not None:
            group_by_source(recall)
        self._recall, self._stop_at, self._rest_ratio = recall, stop_at, rest_ratio
        self.progress: dict[str, Any] = {}
        self._micro_batches: list[dict[str, torch.Tensor]] = []
        self._monitor: GradientMonitor | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Keep the whole batch on one GPU, since a memory does not support `DataParallel`."""
        use_one_gpu(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Start monitoring gradients, and restore the progress of a resumed run."""
        if (
            re.search("recall_.*(nll|regret)", args.metric_for_best_model or "")
            and args.greater_is_better
        ):
            raise ValueError(
                f"a lower {args.metric_for_best_model} is better; pass greater_is_better=False"
            )
        self._close()
        self._monitor = GradientMonitor(_memory_model(given))
        receipt = _checkpoint_folder(args, state) / RECEIPT_FILE
        saved = (
            read_json(receipt).get("progress") if state.global_step and receipt.exists() else None
        )
        self.progress = saved or dict.fromkeys((*_COUNTS, "train_seconds", "rest_seconds"), 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Start timing the step."""
        self._micro_batches, self._step_start = [], time.perf_counter()

    def on_substep_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Record the losses of a micro-batch."""
        self._micro_batches.append(_memory_model(given).loss_parts)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Check that the losses and gradients are finite, and audit the first two steps."""
        model, step = _memory_model(given), state.global_step + 1
        batches = [
            {name: float(x) for name, x in parts.items()}
            for parts in (*self._micro_batches, model.loss_parts)
        ]
        counts = {name: int(sum(batch.get(name, 0) for batch in batches)) for name in _COUNTS}
        losses = {
            name: sum(x[name] * x["supervised_tokens"] for x in batches)
            / max(1, counts["supervised_tokens"])
            for name in batches[0]
            if name not in _COUNTS
        }
        non_finite = self._monitor.pop_non_finite() if self._monitor else []
        problems = [f"the {name} loss is {x}" for name, x in losses.items() if not math.isfinite(x)]
        # Under float16 the gradient scaler expects overflows, and skips those steps itself.
        if non_finite and (problems or not args.fp16):
            problems.append(
                f"the gradient of {non_finite[0]} is not finite (the first of {len(non_finite)})"
            )
        if problems:
            self._close()
            raise FloatingPointError(
                f"at step {step}, {', and '.join(problems)}; the step was not taken"
            )
        auxiliary = sum(x for name, x in losses.items() if name != "supervised")
        if losses:  # empty if the Trainer computes the loss itself
            losses["joint"] = losses["supervised"] + model.settings.loss_weight * auxiliary
        self.progress |= {name: self.progress[name] + count for name, count in counts.items()}
        self.progress |= {"step": step, "max_steps": state.max_steps, "losses": losses}
        if step <= _AUDITED_STEPS:
            _write_report(args, f"audit-{step}.json", audit(model))
        if step == _AUDITED_STEPS and (unused := outside_graph(model.stores)):
            warnings.warn(
                f"{len(unused)} of the stores' tensors, such as {unused[0]}, have no gradient; the memory "
                "learns only from batches that hold source_ids, and labels that follow a prompt",
                stacklevel=1,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Write `progress.json`, request a stop at `stop_at`, and sleep for `rest_ratio`."""
        seconds = time.perf_counter() - self._step_start
        self.progress["train_seconds"] += seconds
        self.progress["rest_seconds"] += seconds * self._rest_ratio
        self.progress |= {"step_seconds": seconds, "peak_memory_bytes": _peak_memory(args.device)}
        _write_report(args, "progress.json", self.progress)
        if state.global_step == self._stop_at:
            control.should_save = control.should_training_stop = True
        time.sleep(seconds * self._rest_ratio)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Evaluate recall, and add the results to the Trainer's metrics."""
        if self._recall is None:
            return
        metrics = evaluate_recall(
            _memory_model(given), self._recall, batch_size=args.per_device_eval_batch_size
        )
        self.progress["recall"] = {"step": state.global_step} | metrics
        _write_report(args, f"recall-{state.global_step}.json", metrics)
        _write_report(args, "progress.json", self.progress)
        for record in given["metrics"], *state.log_history[-1:]:
            record |= _flatten(
                "eval_recall", metrics
            )  # so that `metric_for_best_model` can name one

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Write the receipt into the new checkpoint."""
        if args.should_save:
            write_receipt(
                _memory_model(given), _checkpoint_folder(args, state), progress=self.progress
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Remove the gradient hooks."""
        self._close()

    def _close(self) -> None:
        if self._monitor:
            self._monitor.close()


def _memory_model(given: dict[str, Any]) -> MemoryModel:
    if not isinstance(model := given["model"], MemoryModel):
        raise TypeError(
            f"the Trainer's model is a {type(model).__name__}; pass what attach_memory returns"
        )
    return model


def _flatten(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, dict):
        return {name: value}
    return {
        path: x
        for key, part in value.items()
        for path, x in _flatten(f"{name}_{key}", part).items()
    }


def _checkpoint_folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _write_report(args: Any, name: str, content: Any) -> None:
    if args.should_save:
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        write_json(Path(args.output_dir) / name, content)


def _peak_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
