"""Turns any kind of example into token ids and the mask of those that a loss counts."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from twinspec.chat._conversations import checked_text, normalize_keys, parse_conversation
from twinspec.chat._files import read_records
from twinspec.chat._padding import SpecialIds
from twinspec.chat._template import ChatTemplate, check_length
from twinspec.checks import check_mask
from twinspec.distill import NO_LABEL

# TRL's and `apply_chat_template`'s names for the mask of the tokens to train on.
LOSS_MASKS = ("completion_mask", "assistant_masks")
_CHAT_KEYS = ("messages", "conversations", "prompt", "instruction")
_REMEDY = " to fit the context of"


class TokenSequence(NamedTuple):
    tokens: Int[np.ndarray, "T"]
    scored: Bool[np.ndarray, "T"]

    @property
    def labels(self) -> Int[np.ndarray, "T"]:
        return np.where(self.scored, self.tokens, NO_LABEL)


def is_record(example: Any) -> bool:
    """Whether an example is a text or a conversation that has yet to be tokenized."""
    return isinstance(example, str) or (isinstance(example, Mapping) and "input_ids" not in example)


@dataclass(frozen=True, kw_only=True)
class SequenceReader:
    """Reads texts, conversations, lists of ids, `Example`s and dictionaries with `input_ids`.

    Attributes:
        tokenizer: It renders and tokenizes the texts and conversations.
        missing_tokenizer: The advice for a record that comes without a tokenizer.
        context: The most tokens in a sequence.
        text_key: The key of a record that holds a plain text.
        allow_prompts: Whether a conversation may lack an answer. It then has no scored token.
        special: Recognises padding in a list of ids that has no mask.
    """

    tokenizer: Any = None
    missing_tokenizer: str = "pass tokenizer="
    context: float = math.inf
    text_key: str = "text"
    allow_prompts: bool = False
    special: SpecialIds = SpecialIds()  # noqa: RUF009 (it is immutable)

    def read_all(self, source: Any) -> Iterator[TokenSequence]:
        """Reads a file of records, or any iterable. An error names the line or the index."""
        if isinstance(source, Mapping):
            raise TypeError(
                f"the data is a {type(source).__name__} with the keys {list(source)[:5]}; "
                "pass one split of a dataset, or a tokenizer's input_ids"
            )
        if hasattr(source, "columns"):  # iterating over it would give their names
            raise TypeError('the data is a table; pass its rows, as from to_dict("records")')
        is_file = isinstance(source, str | os.PathLike)
        for number, example in read_records(source) if is_file else enumerate(source):
            try:
                sequence = self.read(example, Path(source).parent if is_file else Path())
            except ValueError as error:
                place = f"{source}, line {number}" if is_file else f"sequence {number}"
                raise ValueError(f"{place}: {error}") from None
            yield sequence

    def read(self, example: Any, folder: Path = Path()) -> TokenSequence:
        if is_record(example):
            return self._record(
                {self.text_key: example} if isinstance(example, str) else example, folder
            )
        if hasattr(example, "source_ids"):  # an `Example`
            if any(name.startswith(("pixel_", "image_")) for name in example.extras):
                raise ValueError("it has an image, and only text can be distilled")
            example = {"input_ids": example.input_ids, "labels": example.labels}
        sequence = self._tokenized(
            example if isinstance(example, Mapping) else {"input_ids": example}
        )
        check_length(range(len(sequence.tokens)), self.context, _REMEDY)
        return sequence

    def _record(self, record: Mapping[str, Any], folder: Path) -> TokenSequence:
        if self.tokenizer is None:
            raise ValueError(f"it has no input_ids; to have it tokenized, {self.missing_tokenizer}")
        record, template = normalize_keys(record), ChatTemplate(self.tokenizer)
        text = record.get(self.text_key.strip().lower())
        is_chat = any(record.get(key) is not None for key in _CHAT_KEYS)
        if text is None or (is_chat and self.text_key == "text"):
            if record.get("instruction") and record.get("context"):
                raise ValueError("the key 'context' would not be read; call it input, or remove it")
            conversation = parse_conversation(record, folder, allow_prompt=self.allow_prompts)
            ids, labels = template.labelled(conversation, self.context, _REMEDY)
            if self.allow_prompts:
                template.check_last_prompt(conversation)
        else:
            check_length(checked_text(text, self.text_key), self.context, _REMEDY)
            ids = labels = template.tokenizer(text, verbose=False)["input_ids"]
            check_length(ids, self.context, _REMEDY)
            if not ids:
                raise ValueError("its text is empty")
        return TokenSequence(np.array(ids, np.int32), np.not_equal(labels, NO_LABEL))

    def _tokenized(self, row: Mapping[str, Any]) -> TokenSequence:
        if "seq_lengths" in row or "position_ids" in row:
            raise ValueError(
                "it may be packed, as it has seq_lengths or position_ids; pass each text alone"
            )
        tokens = _host_array(row["input_ids"])
        if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"tokens has shape {list(tokens.shape)} and dtype {tokens.dtype}; "
                "expected one sequence of one or more token ids"
            )
        marks = {
            name: _host_array(row[name])
            for name in ("attention_mask", "labels", *LOSS_MASKS)
            if row.get(name) is not None
        }
        for name, mark in marks.items():
            if mark.shape != tokens.shape:
                raise ValueError(
                    f"it has {len(tokens)} input_ids, but {name} of shape {list(mark.shape)}"
                )
            if name != "labels":
                check_mask(name, mark)
        if marks.keys().isdisjoint(("attention_mask", "labels")):
            self.special.refuse_padding(tokens, "pass the texts without padding")
        labels = marks.pop("labels", tokens)
        scored = np.all([labels != NO_LABEL, *marks.values()], 0)
        if (labels != tokens)[scored].any():
            raise ValueError(
                "its labels are not its input_ids; pass them unshifted, with -100 where none"
            )
        attended = marks.get("attention_mask", np.ones_like(tokens)) != 0
        return TokenSequence(tokens[attended], scored[attended])


def _host_array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
