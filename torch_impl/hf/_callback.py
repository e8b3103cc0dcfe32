"""Watches and records a memory model's training under the stock Trainer."""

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

from torch_impl.hf._audit import GradientWatch, audit, unreached
from torch_impl.hf._examples import Example
from torch_impl.hf._files import RECEIPT_FILE, write_receipt
from torch_impl.hf._model import MemoryModel
from torch_impl.hf._recall import evaluate_recall, group_by_source
from twinspec.checks import check_integer, check_number
from twinspec.files import read_json, write_json

_AUDITED_STEPS = 2  # a gate that starts at 0 hides what is behind it from the first
_COUNTS = ("tokens", "supervised_tokens")


class MemoryCallback(TrainerCallback):
    """Writes `audit-N.json`, `progress.json` and `recall-N.json`, and a receipt in each checkpoint.

    A non-finite loss or gradient raises `FloatingPointError` before the optimizer's step.

    Args:
        recall: Held-out examples, for `evaluate_recall` at each evaluation.
        stop_at: Save and stop after this step. The schedule stays that of the whole run.
        rest_ratio: After each step, sleep for this share of the time that it took.

    Attributes:
        progress: What `progress.json` holds. Counts and losses are this rank's.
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
        self._batches: list[dict[str, torch.Tensor]] = []
        self._watch: GradientWatch | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (
            re.search("recall_.*(nll|regret)", args.metric_for_best_model or "")
            and args.greater_is_better
        ):
            raise ValueError(
                f"a lower {args.metric_for_best_model} is better; pass greater_is_better=False"
            )
        self._close()
        self._watch = GradientWatch(_model(given))
        receipt = _checkpoint(args, state) / RECEIPT_FILE
        earlier = (
            read_json(receipt).get("progress") if state.global_step and receipt.exists() else None
        )
        self.progress = earlier or dict.fromkeys((*_COUNTS, "train_seconds", "rest_seconds"), 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._batches, self._began = [], time.perf_counter()

    def on_substep_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._batches.append(_model(given).loss_parts)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model, step = _model(given), state.global_step + 1
        batches = [
            {name: float(x) for name, x in parts.items()}
            for parts in (*self._batches, model.loss_parts)
        ]
        counts = {name: int(sum(batch.get(name, 0) for batch in batches)) for name in _COUNTS}
        losses = {
            name: sum(x[name] * x["supervised_tokens"] for x in batches)
            / max(1, counts["supervised_tokens"])
            for name in batches[0]
            if name not in _COUNTS
        }
        faulty = self._watch.faulty() if self._watch else []
        faults = [f"the {name} loss is {x}" for name, x in losses.items() if not math.isfinite(x)]
        # float16's scaler overflows on purpose, and skips the step.
        if faulty and (faults or not args.fp16):
            faults.append(f"the gradient of {faulty[0]} is not finite (the first of {len(faulty)})")
        if faults:
            self._close()
            raise FloatingPointError(
                f"at step {step}, {', and '.join(faults)}; the step was not taken"
            )
        auxiliary = sum(x for name, x in losses.items() if name != "supervised")
        if losses:  # there are none under a loss of the Trainer's own
            losses["joint"] = losses["supervised"] + model.settings.loss_weight * auxiliary
        self.progress |= {name: self.progress[name] + count for name, count in counts.items()}
        self.progress |= {"step": step, "max_steps": state.max_steps, "losses": losses}
        if step <= _AUDITED_STEPS:
            _write(args, f"audit-{step}.json", audit(model))
        if step == _AUDITED_STEPS and (idle := unreached(model.stores)):
            warnings.warn(
                f"{len(idle)} of the stores' tensors, such as {idle[0]}, have no gradient; the memory "
                "learns only from batches that hold source_ids, and labels that follow a prompt",
                stacklevel=1,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        seconds = time.perf_counter() - self._began
        self.progress["train_seconds"] += seconds
        self.progress["rest_seconds"] += seconds * self._rest_ratio
        self.progress |= {"step_seconds": seconds, "peak_memory_bytes": _peak_memory(args.device)}
        _write(args, "progress.json", self.progress)
        if state.global_step == self._stop_at:
            control.should_save = control.should_training_stop = True
        time.sleep(seconds * self._rest_ratio)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recall is None:
            return
        found = evaluate_recall(
            _model(given), self._recall, batch_size=args.per_device_eval_batch_size
        )
        self.progress["recall"] = {"step": state.global_step} | found
        _write(args, f"recall-{state.global_step}.json", found)
        _write(args, "progress.json", self.progress)
        for record in given["metrics"], *state.log_history[-1:]:
            record |= _flat("eval_recall", found)  # so that `metric_for_best_model` can name one

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.should_save:
            write_receipt(_model(given), _checkpoint(args, state), progress=self.progress)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._watch:
            self._watch.close()


def _model(given: dict[str, Any]) -> MemoryModel:
    if not isinstance(model := given["model"], MemoryModel):
        raise TypeError(
            f"the Trainer's model is a {type(model).__name__}; pass what attach_memory returns"
        )
    return model


def _flat(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, dict):
        return {name: value}
    return {
        path: x for key, part in value.items() for path, x in _flat(f"{name}_{key}", part).items()
    }


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _write(args: Any, name: str, content: Any) -> None:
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
