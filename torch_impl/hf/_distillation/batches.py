"""Collates batches for distillation, from a cache or from token ids, and finds the scored tokens."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from torch_impl._masks import as_mask
from torch_impl.hf._distillation.padding import SpecialIds
from twinspec.distill import EMPTY_SLOT, NO_LABEL
from twinspec.teacher_cache import CachedSequence

PromptLength = int | Callable[[list[int]], int] | None
Batch = dict[str, Any]

# TRL's and `apply_chat_template`'s names for the mask of the tokens to train on.
LOSS_MASKS = ("completion_mask", "assistant_masks")
TEACHER_KEYS = ("teacher_ids", "teacher_logp", "teacher_tail_mass")
_PADDING: dict[str, float] = dict.fromkeys(
    ("input_ids", "attention_mask", "position_ids", "token_type_ids", *LOSS_MASKS), 0
)
_PADDING |= {"labels": NO_LABEL} | dict(zip(TEACHER_KEYS, (EMPTY_SLOT, 0, 1), strict=True))
_MARKING = ("attention_mask", "labels")
_MARK_PADDING = "leave the padding out, or give the example an attention_mask"


@dataclass
class Collator:
    """Pads on the right. Row `t` of the labels and of the teacher describes `input_ids[t]`."""

    prompt_length: PromptLength = None
    special: SpecialIds = field(default_factory=SpecialIds)

    def __call__(self, examples: Sequence[Any]) -> Batch:
        rows = [self._row(example) for example in examples]
        if partial := [name for row in rows for name in row if any(name not in x for x in rows)]:
            raise ValueError(f"only some examples of a batch have {partial[0]}")
        batch = {n: pad_sequence([row[n] for row in rows], True, _PADDING[n]) for n in rows[0]}
        if self.prompt_length is not None and is_packed(batch):
            raise ValueError("a packed example takes no prompt_length; give it labels")
        return batch

    def _row(self, example: Any) -> dict[str, Tensor]:
        example_fields = _fields(example)
        row = {n: torch.as_tensor(x) for n, x in example_fields.items() if n != "seq_lengths"}
        tokens = row["input_ids"] = _checked_tokens(row["input_ids"])
        if mismatched := [name for name, x in row.items() if x.shape[:1] != tokens.shape]:
            raise ValueError(
                f"an example has {len(tokens)} input_ids, but {mismatched[0]} of shape "
                f"{list(row[mismatched[0]].shape)}"
            )
        if "seq_lengths" in example_fields:
            row["position_ids"] = _positions(example_fields["seq_lengths"], len(tokens))
        if row.keys().isdisjoint(_MARKING):
            self.special.refuse_padding(tokens, _MARK_PADDING)
        attended = row.setdefault("attention_mask", torch.ones_like(tokens))
        row["labels"] = row.get("labels", tokens).long().clone()
        (unpadded,), length = attended.nonzero(as_tuple=True), self.prompt_length
        length = length(tokens[unpadded].tolist()) if callable(length) else length or 0
        if length < 0:
            raise ValueError(f"prompt_length gave {length}; it must be 0 or more")
        row["labels"][unpadded[:length]] = NO_LABEL
        return row


@dataclass
class CheckedCollator:
    """Wraps a user's collator, and raises if it drops a loss mask or the document boundaries."""

    collate: Callable[[Sequence[Any]], Batch]
    special: SpecialIds = field(default_factory=SpecialIds)

    def __call__(self, examples: Sequence[Any]) -> Batch:
        if any(isinstance(example, CachedSequence) for example in examples):
            raise ValueError(
                "a teacher cache is padded by the Trainer itself; leave data_collator out"
            )
        batch = self.collate(examples)
        for name in (*LOSS_MASKS, "seq_lengths"):
            if name not in batch and any(isinstance(x, Mapping) and name in x for x in examples):
                raise ValueError(
                    f"data_collator drops the examples' {name}; leave it out, or put -100 into labels"
                )
        for tokens in () if any(name in batch for name in _MARKING) else batch["input_ids"]:
            self.special.refuse_padding(tokens, _MARK_PADDING)
        return batch


def is_packed(batch: Batch) -> bool:
    """Whether a document starts in the middle of some row."""
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if positions is None or positions.ndim != 2 or (mask is not None and mask.ndim != 2):
        return False
    restarts = positions.diff() <= 0
    return bool((restarts if mask is None else restarts & (mask[:, 1:] * mask[:, :-1] != 0)).any())


def with_padding_as_documents(inputs: Batch) -> Batch:
    """Drops the attention mask, since transformers separates packed documents only if there is none."""
    if (mask := inputs.get("attention_mask")) is None:
        return inputs
    positions, is_text = inputs["position_ids"], mask != 0
    # A text that starts at position 1 would continue the padding before it, were that at 0.
    follows = torch.nn.functional.pad(positions[:, 1:] == 1, (0, 1))
    rest = {name: x for name, x in inputs.items() if name != "attention_mask"}
    return rest | {"position_ids": torch.where(is_text, positions, follows.to(positions.dtype))}


def without_left_padding(batch: Batch) -> Batch:
    """Moves each row's leading padding to its end, since many models would count it as positions."""
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2 or "position_ids" in batch or mask[:, 0].all():
        return batch
    rows, columns = (torch.arange(size, device=mask.device) for size in mask.shape)
    starts = (mask != 0).int().argmax(1, keepdim=True)
    rotated = rows[:, None], (columns + starts) % len(columns)
    return {
        name: x[rotated] if isinstance(x, Tensor) and x.shape[:2] == mask.shape else x
        for name, x in batch.items()
    }


def batch_labels(batch: Batch) -> Int[Tensor, "B T"]:
    labels: Tensor = batch["labels" if "labels" in batch else "input_ids"]
    return labels


def scored_positions(batch: Batch, *, needs_teacher: bool) -> Bool[Tensor, "B T-1"]:
    """Marks the positions whose next token is scored. `needs_teacher` excludes empty cache rows."""
    scored = batch_labels(batch) != NO_LABEL
    for name in LOSS_MASKS:
        if name in batch:
            scored = scored & as_mask(name, batch[name])
    if needs_teacher and "teacher_ids" in batch:
        scored = scored & (batch["teacher_ids"] >= 0).any(-1)
    if (positions := batch.get("position_ids")) is not None and positions.ndim == 2:
        # The first token of a packed document does not follow from the one before.
        scored = scored & (positions.diff(prepend=positions[:, :1]) > 0)
    attention = batch.get("attention_mask")
    if attention is None or attention.ndim != 2:
        return scored[:, 1:]
    attended = as_mask("attention_mask", attention)
    return scored[:, 1:] & attended[:, 1:] & attended[:, :-1]


def leaf_datasets(dataset: Any) -> Iterator[Any]:
    """Yields the datasets inside any `Subset` and `ConcatDataset` wrappers."""
    if isinstance(dataset, Subset):
        yield from leaf_datasets(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from itertools.chain(*map(leaf_datasets, dataset.datasets))
    elif dataset is not None:
        yield dataset


def first_examples(dataset: Any, count: int) -> list[Any]:
    """Returns up to `count` examples, or none from a stream, which reading could exhaust."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return []
    return [dataset[index] for index in range(min(count, len(dataset)))]  # type: ignore[index]


def example_tokens(example: Any) -> Int[Tensor, "T"] | None:
    """Returns an example's token ids, or None if only the user's collator can produce them."""
    if isinstance(example, CachedSequence):
        return torch.as_tensor(example.tokens).long()
    tokens = example.get("input_ids") if isinstance(example, Mapping) else example
    is_array = hasattr(tokens, "shape")
    if is_array or (isinstance(tokens, list) and all(isinstance(x, int) for x in tokens)):
        return _checked_tokens(torch.as_tensor(tokens))
    return None


def _fields(example: Any) -> Mapping[str, Any]:
    if isinstance(example, CachedSequence):
        return {"input_ids": example.tokens} | dict(
            zip(TEACHER_KEYS, example.teacher, strict=False)
        )
    if isinstance(example, str) or (isinstance(example, Mapping) and "input_ids" not in example):
        raise ValueError("an example has no input_ids; tokenize the texts first")
    if not isinstance(example, Mapping):
        return {"input_ids": example}
    if unknown := [name for name in example if name not in (*_PADDING, "seq_lengths")]:
        raise ValueError(
            f"an example has {unknown[0]!r}, which cannot be padded here; remove it, or pass a "
            "data_collator"
        )
    return example


def _positions(lengths: Sequence[int], total: int) -> Int[Tensor, "T"]:
    if sum(lengths) != total:
        raise ValueError(
            f"an example has {total} input_ids, but seq_lengths of {sum(lengths)} in all"
        )
    return torch.cat([torch.arange(length) for length in lengths])


def _checked_tokens(tokens: Tensor) -> Int[Tensor, "T"]:
    if tokens.ndim != 1 or not len(tokens) or tokens.is_floating_point():
        raise ValueError(
            f"an example's input_ids have shape {list(tokens.shape)} and dtype {tokens.dtype}; "
            "expected one sequence of one or more token ids"
        )
    return tokens.long()
