"""Prepares a Trainer's datasets: tokenizes texts and conversations, and applies TRL's `SFTConfig`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import BatchEncoding

from torch_impl.hf._distillation.batches import Collator, first_examples, tokenized_row
from torch_impl.hf._examples import Example
from twinspec.chat import SequenceReader, is_record

# The settings of `SFTConfig` that would change the data or the loss, with the values that do not.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "packing": ((False,), "pack the examples yourself, and give each its seq_lengths"),
    "eval_packing": ((None, False), "pack the examples yourself, and give each its seq_lengths"),
    "padding_free": ((False,), "pass transformers' DataCollatorWithFlattening as data_collator"),
    "chat_template_path": ((None,), "set the tokenizer's chat_template"),
    "eos_token": ((None,), "set the tokenizer's eos_token"),
    "completion_only_loss": ((None, True), "to score prompts too, pass whole texts"),
    "loss_type": (("nll", "chunked_nll", None), "the loss is the bucket loss"),
    "router_aux_loss_coef": ((None,), "set it in the student's config"),
    "truncation_mode": (("keep_start",), "shorten the examples yourself"),
}


def apply_sft_settings(args: Any, collator: Any, train_dataset: Any) -> None:
    """Honours or refuses each setting of the data that `args` has beyond `TrainingArguments`."""
    for name, (harmless, advice) in _REFUSED.items():
        if (value := getattr(args, name, harmless[0])) not in harmless:
            raise ValueError(f"DistillationTrainer does not support {name}={value!r}; {advice}")
    if getattr(args, "shuffle_dataset", False) and isinstance(train_dataset, IterableDataset):
        raise ValueError("DistillationTrainer cannot shuffle a stream; call its shuffle() yourself")
    collator.max_length = getattr(args, "max_length", None)
    marking = ("assistant_only_loss", "completion_only_loss")
    collator.needs_marks = next((name for name in marking if getattr(args, name, None)), None)
    if isinstance(multiple := getattr(args, "pad_to_multiple_of", None), int):
        if not isinstance(collator, Collator):
            raise ValueError("pad_to_multiple_of and data_collator are both given; set it there")
        collator.multiple = multiple


def takes_raw_records(args: Any, data_collator: Any) -> bool:
    """Whether the user's own collator is to see the examples as they are."""
    is_skipped = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    return data_collator is not None and (
        is_skipped or not getattr(args, "remove_unused_columns", True)
    )


def tokenized(dataset: Any, reader: SequenceReader | None) -> Any:
    """Reads every record now, so that a bad one is named before training. A stream is left as it is."""
    if isinstance(dataset, BatchEncoding):
        raise TypeError("a dataset is a tokenizer's whole output; pass its input_ids, unpadded")
    if isinstance(dataset, Mapping):
        raise TypeError(
            f"a dataset is a {type(dataset).__name__} of {list(dataset)[:5]}; pass one split"
        )
    if isinstance(dataset, str | os.PathLike):
        if not Path(dataset).is_file():
            raise TypeError(
                f"a dataset is the path {dataset!r}, which is no file; open a cache with TeacherCache(path)"
            )
    elif not any(is_record(x) or isinstance(x, Example) for x in first_examples(dataset, 1)):
        return dataset
    if reader is None:
        return dataset
    is_file = isinstance(dataset, str | os.PathLike)
    examples = dataset if is_file else map(dataset.__getitem__, range(len(dataset)))
    if not (rows := list(map(tokenized_row, reader.read_all(examples)))):
        raise ValueError(f"{dataset} holds no example")
    return rows
