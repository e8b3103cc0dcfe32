"""Batches for distillation, from a cache or from tokenized texts, and which of their tokens count."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from torch_impl._masks import as_mask
from twinspec.distill import EMPTY_SLOT, NO_LABEL
from twinspec.teacher_cache import CachedSequence

PromptLength = int | Callable[[list[int]], int] | None
Batch = dict[str, Any]

# As TRL and `apply_chat_template` name the tokens that are to be learned.
LOSS_MASKS = ("completion_mask", "assistant_masks")
TEACHER_KEYS = ("teacher_ids", "teacher_logp", "teacher_tail_mass")
_PADDING: dict[str, float] = dict.fromkeys(
    ("input_ids", "attention_mask", "position_ids", "token_type_ids", *LOSS_MASKS), 0
)
_PADDING |= {"labels": NO_LABEL} | dict(zip(TEACHER_KEYS, (EMPTY_SLOT, 0, 1), strict=True))


@dataclass(frozen=True)
class Collator:
    """Pads on the right. Row `t` of the labels and of the teacher is about `input_ids[t]`."""

    prompt_length: PromptLength = None

    def __call__(self, examples: Sequence[Any]) -> Batch:
        rows = [self._row(example) for example in examples]
        if strays := [name for row in rows for name in row if any(name not in x for x in rows)]:
            raise ValueError(f"only some examples of a batch have {strays[0]}")
        batch = {n: pad_sequence([row[n] for row in rows], True, _PADDING[n]) for n in rows[0]}
        if any(_is_packed(row) for row in rows):
            if self.prompt_length is not None or not all(
                row["attention_mask"].all() for row in rows
            ):
                raise ValueError(
                    "a packed example takes no padding and no prompt_length; give it labels"
                )
            # transformers keeps packed documents apart only where there is no mask.
            batch["labels"].masked_fill_(batch.pop("attention_mask") == 0, NO_LABEL)
        return batch

    def _row(self, example: Any) -> dict[str, Tensor]:
        example_fields = _fields(example)
        row = {n: torch.as_tensor(x) for n, x in example_fields.items() if n != "seq_lengths"}
        tokens = row["input_ids"] = _checked_tokens(row["input_ids"])
        if misfits := [name for name, x in row.items() if x.shape[:1] != tokens.shape]:
            raise ValueError(
                f"an example has {len(tokens)} input_ids, but {misfits[0]} of shape "
                f"{list(row[misfits[0]].shape)}"
            )
        if "seq_lengths" in example_fields:
            row["position_ids"] = _positions(example_fields["seq_lengths"], len(tokens))
        attended = row.setdefault("attention_mask", torch.ones_like(tokens))
        row["labels"] = row.get("labels", tokens).long().clone()
        (real,), length = attended.nonzero(as_tuple=True), self.prompt_length
        length = length(tokens[real].tolist()) if callable(length) else length or 0
        if length < 0:
            raise ValueError(f"prompt_length gave {length}; it must be 0 or more")
        row["labels"][real[:length]] = NO_LABEL
        return row


@dataclass(frozen=True)
class KeepingMasks:
    """A collator of the user's own, which may drop what says that a token is not to be learned."""

    collate: Callable[[Sequence[Any]], Batch]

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
        return batch


def labels_of(batch: Batch) -> Int[Tensor, "B T"]:
    labels: Tensor = batch["labels" if "labels" in batch else "input_ids"]
    return labels


def scored_positions(batch: Batch, *, needs_teacher: bool) -> Bool[Tensor, "B T-1"]:
    """Those whose next token counts. With `needs_teacher`, only where a cache has a row for it."""
    counts = labels_of(batch) != NO_LABEL
    for name in (name for name in LOSS_MASKS if name in batch):
        counts = counts & as_mask(name, batch[name])
    if needs_teacher and "teacher_ids" in batch:
        counts = counts & (batch["teacher_ids"] >= 0).any(-1)
    if (positions := batch.get("position_ids")) is not None and positions.ndim == 2:
        counts = counts & (positions != 0)  # the first token of a packed document
    attention = batch.get("attention_mask")
    if attention is None or attention.ndim != 2:
        return counts[:, 1:]
    attended = as_mask("attention_mask", attention)
    return counts[:, 1:] & attended[:, 1:] & attended[:, :-1]


def parts_of(dataset: Any) -> Iterator[Any]:
    """What lies under torch's own wrappers."""
    if isinstance(dataset, Subset):
        yield from parts_of(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from itertools.chain(*map(parts_of, dataset.datasets))
    elif dataset is not None:
        yield dataset


def first_examples(dataset: Any, count: int) -> list[Any]:
    """None of a stream, which reading could use up."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return []
    return [dataset[index] for index in range(min(count, len(dataset)))]  # type: ignore[index]


def tokens_of(example: Any) -> Int[Tensor, "T"] | None:
    """None if only a collator of the user's own can make them."""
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
    if strays := [name for name in example if name not in (*_PADDING, "seq_lengths")]:
        raise ValueError(
            f"an example has {strays[0]!r}, which cannot be padded here; remove it, or pass a "
            "data_collator"
        )
    return example


def _positions(lengths: Sequence[int], total: int) -> Int[Tensor, "T"]:
    if sum(lengths) != total:
        raise ValueError(
            f"an example has {total} input_ids, but seq_lengths of {sum(lengths)} in all"
        )
    return torch.cat([torch.arange(length) for length in lengths])


def _is_packed(row: Mapping[str, Tensor]) -> bool:
    positions = row.get("position_ids", row["input_ids"][:0])
    return len(positions) > 0 and int((positions[row["attention_mask"] != 0] == 0).sum()) > 1


def _checked_tokens(tokens: Tensor) -> Int[Tensor, "T"]:
    if tokens.ndim != 1 or not len(tokens) or tokens.is_floating_point():
        raise ValueError(
            f"an example's input_ids have shape {list(tokens.shape)} and dtype {tokens.dtype}; "
            "expected one sequence of one or more token ids"
        )
    return tokens.long()
