"""Turns a text into drafting problems: prompts from it, and the teacher's own answers to them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Bool, Float, Int

from experiments._run import progress
from experiments.distill_draft._teacher import Answers, answer
from torch_impl.distill import DRAFT_POSITION_WEIGHTS, TeacherTopK
from twinspec.files import replace_atomically

DRAFT_LENGTH = len(DRAFT_POSITION_WEIGHTS)
LONGEST_MATCH = 6
REPEAT_LENGTH = 8  # so long a run of tokens seldom recurs by chance
_MAX_CHARACTERS_PER_TOKEN = 32  # on average over a window
_MIN_WINDOWS = 10
_PROMPT_BATCH_SIZE = 64
_TOKENIZER_OPTIONS = {"verbose": False, "add_special_tokens": False}


class Context(NamedTuple):
    """What the head knows of the text before a token: the last token, and what `look_back` finds."""

    previous: Int[Any, "*batch"]
    copied: Int[Any, "*batch"]
    matched: Int[Any, "*batch"]


class DraftBatch(NamedTuple):
    """At an anchor the teacher supplies one token from `hidden`; the head drafts the five after it."""

    hidden: Float[Any, "B D"]
    context: Context
    labels: Int[Any, "B 5"]
    teacher: TeacherTopK[Any]


def look_back(tokens: list[int]) -> Context:
    """Finds the longest suffix that occurs earlier in the text, and the token that last followed it."""
    last, copied, matched = tokens[-1], 0, 0
    for end in [at for at, token in enumerate(tokens[:-1]) if token == last]:
        length = 1
        while length < min(LONGEST_MATCH, end + 1) and tokens[end - length] == tokens[-1 - length]:
            length += 1
        if length >= matched:
            copied, matched = tokens[end + 1], length
    return Context(last, copied, matched)


@dataclass(frozen=True)
class Corpus:
    """Prompts in the order of the text, and their answers, of which `lengths` tokens count."""

    prompts: Int[np.ndarray, "W Q"]
    answers: Answers
    lengths: Int[np.ndarray, "W"]

    def windows(self, split: str) -> range:
        """Each split is a contiguous part of the text."""
        count = len(self.prompts)
        tenth = count // 10
        return {
            "train": range(count - 2 * tenth),
            "validation": range(count - 2 * tenth, count - tenth),
            "held_out": range(count - tenth, count),
        }[split]

    def anchors(self, split: str) -> Int[np.ndarray, "N 2"]:
        """Every (window, position in its answer) with five tokens to draft."""
        found = [(w, a) for w in self.windows(split) for a in range(self.lengths[w] - DRAFT_LENGTH)]
        if not found:
            raise ValueError(f"no answer in the {split} split has over {DRAFT_LENGTH} tokens")
        return np.array(found)

    def batch(self, anchors: Int[np.ndarray, "B 2"]) -> DraftBatch:
        drafted = _drafted(anchors)
        return DraftBatch(
            hidden=self.answers.hidden[anchors[:, 0], anchors[:, 1]],
            context=Context(*np.moveaxis(self._contexts[drafted], -1, 0)),
            labels=self.answers.tokens[drafted],
            teacher=TeacherTopK(*(field[drafted] for field in self.answers.teacher[:3])),
        )

    def verifier_hidden(self, anchors: Int[np.ndarray, "B 2"]) -> Float[np.ndarray, "B 5 D"]:
        """The states from which the teacher predicts each drafted token."""
        return np.asarray(self.answers.hidden[_drafted(anchors)])

    def repeats(self, anchors: Int[np.ndarray, "B 2"]) -> Bool[np.ndarray, "B 5"]:
        """Whether each drafted token is in a run of `REPEAT_LENGTH` that its answer has had before."""
        return np.asarray(self._repeats[_drafted(anchors)])

    @cached_property
    def _repeats(self) -> Bool[np.ndarray, "W A"]:
        marks = np.zeros(self.answers.tokens.shape, bool)
        for row, tokens, length in zip(
            marks, self.answers.tokens.tolist(), self.lengths, strict=True
        ):
            first_at: dict[tuple[int, ...], int] = {}
            for start in range(length - REPEAT_LENGTH + 1):
                run = slice(start, start + REPEAT_LENGTH)
                row[run] |= first_at.setdefault(tuple(tokens[run]), start) < start
        return marks

    @cached_property
    def _contexts(self) -> Int[np.ndarray, "W A 3"]:
        texts, start = (
            np.hstack([self.prompts, self.answers.tokens]).tolist(),
            self.prompts.shape[1],
        )
        return np.array([[look_back(x[:end]) for end in range(start, len(x))] for x in texts])


def _drafted(anchors: Int[np.ndarray, "B 2"]) -> tuple[Any, Any]:
    return anchors[:, :1], anchors[:, 1:] + 1 + np.arange(DRAFT_LENGTH)


def spread_windows(
    text: str, tokenizer: Any, windows: int, length: int
) -> Int[np.ndarray, "windows length"]:
    piece = _MAX_CHARACTERS_PER_TOKEN * length
    if len(text) > windows * piece > 0:  # tokenizing all of it would take gigabytes
        starts = np.linspace(0, len(text) - piece, windows).astype(int)
        rows = (tokenizer(text[at : at + piece], **_TOKENIZER_OPTIONS).input_ids for at in starts)
        ids = np.array([row[-length:] for row in rows if len(row) >= length], np.int32).ravel()
    else:
        ids = np.array(tokenizer(text, **_TOKENIZER_OPTIONS).input_ids, np.int32)
    available = len(ids) // length
    if min(available, windows) < _MIN_WINDOWS:
        raise ValueError(
            f"the run needs {_MIN_WINDOWS} or more windows of {length} tokens; "
            f"the text has {len(ids)} tokens and --windows is {windows}"
        )
    chosen = np.linspace(0, available - 1, min(windows, available)).round().astype(int)
    return ids[: available * length].reshape(available, length).take(chosen, axis=0)


def build_corpus(
    model: Any,
    prompts: Int[np.ndarray, "W Q"],
    *,
    length: int,
    k: int,
    ends: list[int],
    caches: Path,
) -> Corpus:
    """Answers are kept in `caches`, a batch to a file, so a second run starts at once."""
    context = getattr(model.config, "max_position_embeddings", None)
    if context and prompts.shape[1] + length + DRAFT_LENGTH > context:
        raise ValueError(f"--window-length is too long for the model's context of {context}")
    caches.mkdir(parents=True, exist_ok=True)
    parts = []
    batches = np.split(prompts, range(_PROMPT_BATCH_SIZE, len(prompts), _PROMPT_BATCH_SIZE))
    for batch in progress(batches, "The teacher answers"):
        key = repr((model.name_or_path, k, length, batch.shape)).encode() + batch.tobytes()
        path = caches / f"{hashlib.sha256(key).hexdigest()[:16]}.safetensors"
        if not path.exists():
            _, hidden, teacher = answer(model, batch, length, k)
            arrays = dict(zip(("hidden", *teacher._fields), (hidden, *teacher[:3]), strict=False))
            with replace_atomically(path) as partial:
                partial.write_bytes(safetensors.numpy.save(arrays))
        parts.append(safetensors.numpy.load_file(path))
    whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    hidden, tokens = whole.pop("hidden"), whole["ids"][..., 0]
    is_end = np.isin(tokens, ends)
    lengths = np.where(is_end.any(-1), is_end.argmax(-1) + 1, length)
    return Corpus(prompts, Answers(tokens, hidden, TeacherTopK(**whole)), lengths)
