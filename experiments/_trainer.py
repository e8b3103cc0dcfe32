"""Shared code of the two experiments that train a memory with `transformers.Trainer`."""

from typing import Any

import torch
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from experiments._run import RunFolder, print_table
from torch_impl.hf import MemoryCallback, MemoryModel, collate_examples


class _ProgressBar(ProgressCallback):
    def on_log(self, *_: Any, **__: Any) -> None:
        """Prints nothing, since the metrics file holds the logs."""


class _MetricsLogger(TrainerCallback):
    def __init__(self, folder: RunFolder, callback: MemoryCallback) -> None:
        self._folder, self._callback = folder, callback

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._folder.keep_metrics(state.global_step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._folder.log(step=self._callback.progress["step"], **self._callback.progress["losses"])


def train(
    model: MemoryModel,
    examples: Any,
    folder: RunFolder,
    callback: MemoryCallback,
    resume: str | None = None,
    collate: Any = collate_examples,
    **arguments: Any,
) -> Trainer:
    """Trains, and saves the weights to the folder's `model`. `arguments` go to `TrainingArguments`."""
    trainer = Trainer(
        model,
        TrainingArguments(
            str(folder.path),
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            **arguments,
        ),
        data_collator=collate,
        train_dataset=examples,
        callbacks=[callback, _MetricsLogger(folder, callback), _ProgressBar()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume)
    model.save_pretrained(folder.path / "model")
    return trainer


def print_recall(recall: dict[str, Any]) -> None:
    kinds = "correct", "empty", "wrong"
    print_table(
        "Held-out recall",
        ("store", *(f"{metric}: {kind}" for metric in ("exact", "NLL") for kind in kinds)),
        [
            (
                name,
                *(f"{x[metric][kind]:.3f}" for metric in ("exact_match", "nll") for kind in kinds),
            )
            for name, x in ({"all": recall} | recall["stores"]).items()
        ],
    )
