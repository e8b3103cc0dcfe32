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
from torch_impl.hf._examples import Example
from twinspec.chat import (
    LOSS_MASKS,
    RECORD_KEYS,
    SequenceReader,
    SpecialIds,
    TokenSequence,
    is_record,
)
from twinspec.distill import EMPTY_SLOT, NO_LABEL
from twinspec.teacher_cache import CachedSequence

PromptLength = int | Callable[[list[int]], int] | None
Batch = dict[str, Any]

TEACHER_KEYS = ("teacher_ids", "teacher_logp", "teacher_tail_mass")
_PADDING: dict[str, float] = dict.fromkeys(
    ("input_ids", "attention_mask", "position_ids", "token_type_ids", *LOSS_MASKS), 0
)
_PADDING |= {"labels": NO_LABEL} | dict(zip(TEACHER_KEYS, (EMPTY_SLOT, 0, 1), strict=True))
_MARKING = ("attention_mask", "labels")
_MARK_PADDING = "leave the padding out, or give the example an attention_mask"


@dataclass(kw_only=True)
class _Rules:
    """`max_length` and `needs_marks`, the name of a setting that asks for answers alone, are TRL's."""

    special: SpecialIds = field(default_factory=SpecialIds)
    max_length: int | None = None
    needs_marks: str | None = None

    def check_marks(self, row: Mapping[str, Any]) -> None:
        if self.needs_marks and row.keys().isdisjoint(("labels", *LOSS_MASKS, *TEACHER_KEYS)):
            raise ValueError(
                f"{self.needs_marks} is set, but an example does not mark its answers; pass "
                "conversations without input_ids, or give each example labels"
            )


@dataclass
class Collator(_Rules):
    """Pads on the right. Row `t` of the labels and of the teacher describes `input_ids[t]`."""

    reader: SequenceReader
    prompt_length: PromptLength = None
    multiple: int = 1

    def __call__(self, examples: Sequence[Any]) -> Batch:
        rows = [self._truncated(self._row(example)) for example in examples]
        if partial := [name for row in rows for name in row if any(name not in x for x in rows)]:
            raise ValueError(f"only some examples of a batch have {partial[0]}")
        batch = {n: pad_sequence([row[n] for row in rows], True, _PADDING[n]) for n in rows[0]}
        if self.prompt_length is not None and is_packed(batch):
            raise ValueError("a packed example takes no prompt_length; give it labels")
        extra = -batch["input_ids"].shape[1] % self.multiple
        return {
            name: torch.nn.functional.pad(
                x, (0, 0) * (x.ndim - 2) + (0, extra), value=_PADDING[name]
            )
            for name, x in batch.items()
        }

    def _truncated(self, row: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = {name: x[: self.max_length] for name, x in row.items()}
        length, whole = len(kept["input_ids"]), len(row["input_ids"])
        if self.reader.allow_prompts and last_answer_start(scored_tokens(kept)) == length < whole:
            raise ValueError(
                f"max_length={length} cuts the prompt of an example of {whole} tokens, so no answer "
                "to it can be sampled; raise max_length, or leave such examples out"
            )
        return kept

    def _row(self, example: Any) -> dict[str, Tensor]:
        if is_record(example) or isinstance(example, Example):  # from a stream
            example = tokenized_row(self.reader.read(example))
        example_fields = _fields(example, self.reader.text_key)
        if self.prompt_length is None:
            self.check_marks(example_fields)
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
        attended = row["attention_mask"] = as_mask(
            "attention_mask", row.get("attention_mask", torch.ones_like(tokens))
        ).long()
        row["labels"] = row.get("labels", tokens).long().clone()
        (unpadded,), length = attended.nonzero(as_tuple=True), self.prompt_length
        length = length(tokens[unpadded].tolist()) if callable(length) else length or 0
        if length < 0:
            raise ValueError(f"prompt_length gave {length}; it must be 0 or more")
        row["labels"][unpadded[:length]] = NO_LABEL
        return row


@dataclass
class CheckedCollator(_Rules):
    """Wraps a user's collator, and raises if it drops a loss mask or the document boundaries."""

    collate: Callable[[Sequence[Any]], Batch]

    def __call__(self, examples: Sequence[Any]) -> Batch:
        if any(isinstance(example, CachedSequence) for example in examples):
            raise ValueError(
                "a teacher cache is padded by the Trainer itself; leave data_collator out"
            )
        batch = self.collate(examples)
        self.check_marks(batch)
        if self.max_length and (length := batch["input_ids"].shape[1]) > self.max_length:
            raise ValueError(
                f"data_collator gave {length} tokens, and max_length is {self.max_length}; truncate "
                "them there, or set max_length=None"
            )
        for name in (*LOSS_MASKS, "seq_lengths"):
            if name not in batch and any(isinstance(x, Mapping) and name in x for x in examples):
                raise ValueError(
                    f"data_collator drops the examples' {name}; leave it out, or put -100 into labels"
                )
        _check_labels_kept(examples, batch)
        for tokens in () if any(name in batch for name in _MARKING) else batch["input_ids"]:
            self.special.refuse_padding(tokens, _MARK_PADDING)
        return batch


def _check_labels_kept(examples: Sequence[Any], batch: Batch) -> None:
    """A collator may add tokens or truncate, but must not score more and leave out fewer."""
    if not all(isinstance(x, Mapping) and "input_ids" in x for x in examples):
        return

    def counts(rows: Mapping[str, Any]) -> Int[Tensor, "2"]:
        labels = torch.as_tensor(rows.get("labels", rows["input_ids"]))
        mask = torch.as_tensor(rows.get("attention_mask", 1))
        is_text = mask != 0 if mask.shape == labels.shape else torch.ones_like(labels).bool()
        return torch.stack([(x & is_text).sum() for x in (labels != NO_LABEL, labels == NO_LABEL)])

    scored, unscored = counts(batch).cpu() - sum(counts(x).cpu() for x in examples)
    if scored > 0 > unscored:
        raise ValueError(
            "data_collator drops the examples' labels, and would have their prompts scored; leave it "
            "out, or give every example labels and use one that keeps them"
        )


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


def tokenized_row(sequence: TokenSequence) -> dict[str, Any]:
    """A plain text gets a mask in place of labels, so that it does not pass for marked answers."""
    if sequence.scored.all():
        return {"input_ids": sequence.tokens, "attention_mask": sequence.scored.astype("int8")}
    return {"input_ids": sequence.tokens, "labels": sequence.labels}


def scored_tokens(batch: Batch) -> Bool[Tensor, "B T"]:
    """Marks the tokens that the labels and the loss masks count."""
    scored = batch_labels(batch) != NO_LABEL
    for name in LOSS_MASKS:
        if name in batch:
            scored = scored & as_mask(name, batch[name])
    return scored


def last_answer_start(scored: Bool[Tensor, "T"]) -> int:
    """It is the row's length if the row marks no answer, and so is a prompt itself."""
    starts = (scored[1:] & ~scored[:-1]).nonzero()
    return int(starts[-1]) + 1 if len(starts) else len(scored)


def scored_positions(batch: Batch, *, needs_teacher: bool) -> Bool[Tensor, "B T-1"]:
    """Marks the positions whose next token is scored. `needs_teacher` excludes empty cache rows."""
    scored = scored_tokens(batch)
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


def _fields(example: Any, text_key: str) -> Mapping[str, Any]:
    if isinstance(example, CachedSequence):
        fields = {"input_ids": example.tokens} | dict(
            zip(TEACHER_KEYS, example.teacher, strict=False)
        )
        if example.scored is not None:
            fields["labels"] = TokenSequence(example.tokens, example.scored).labels
        return fields
    if not isinstance(example, Mapping):
        return {"input_ids": example}
    # An example that has been tokenized may still hold the record that it came from.
    fields = {name: x for name, x in example.items() if name not in (*RECORD_KEYS, text_key)}
    if unknown := [name for name in fields if name not in (*_PADDING, "seq_lengths")]:
        raise ValueError(
            f"an example has {unknown[0]!r}, which cannot be padded here; remove it, or pass a "
            "data_collator"
        )
    return fields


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
