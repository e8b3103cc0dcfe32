"""What the two scripts that train a memory with the stock Trainer share."""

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


class _Bar(ProgressCallback):
    def on_log(self, *_: Any, **__: Any) -> None:
        """The metrics file holds them."""


class _Metrics(TrainerCallback):
    def __init__(self, folder: RunFolder, watcher: MemoryCallback) -> None:
        self._folder, self._watcher = folder, watcher

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._folder.keep_metrics(state.global_step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._folder.log(step=self._watcher.progress["step"], **self._watcher.progress["losses"])


def train(
    model: MemoryModel,
    examples: Any,
    folder: RunFolder,
    watcher: MemoryCallback,
    resume: str | None = None,
    collate: Any = collate_examples,
    **arguments: Any,
) -> Trainer:
    """The trained weights end in the folder's `model`."""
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
        callbacks=[watcher, _Metrics(folder, watcher), _Bar()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume)
    model.save_pretrained(folder.path / "model")
    return trainer


def print_recall(found: dict[str, Any]) -> None:
    kinds = "correct", "empty", "wrong"
    print_table(
        "Held-out recall",
        ("store", *(f"{measure}: {kind}" for measure in ("exact", "NLL") for kind in kinds)),
        [
            (
                name,
                *(
                    f"{x[measure][kind]:.3f}"
                    for measure in ("exact_match", "nll")
                    for kind in kinds
                ),
            )
            for name, x in ({"all": found} | found["stores"]).items()
        ],
    )
