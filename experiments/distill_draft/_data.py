"""Turns a text into drafting problems: the teacher's hidden states and its cached top K."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments._run import progress
from torch_impl.distill import DRAFT_POSITION_WEIGHTS, TeacherTopK
from torch_impl.hf import cache_teacher

DRAFT_LENGTH = len(DRAFT_POSITION_WEIGHTS)
_MOST_CHARACTERS_IN_A_TOKEN = 32  # on average over a window
_FEWEST_WINDOWS = 10


class DraftBatch(NamedTuple):
    """At an anchor `t` the teacher supplies token `t + 1`; the head drafts the five after it."""

    hidden: Float[Any, "B D"]
    previous: Int[Any, "B 5"]
    labels: Int[Any, "B 5"]
    teacher: TeacherTopK[Any]


@dataclass(frozen=True)
class Corpus:
    """Windows of a text, in order. `teacher[w, t]` is the distribution of `tokens[w, t]`."""

    tokens: Int[np.ndarray, "W T"]
    hidden: Float[np.ndarray, "W T D"]
    teacher: TeacherTopK[NDArray[Any]]
    head: Float[np.ndarray, "V D"]

    def anchors(self, split: str) -> Int[np.ndarray, "A 2"]:
        """Every (window, position) with five tokens to draft. Splits are successive stretches."""
        count, length = self.tokens.shape
        tenth = count // 10
        bounds = {
            "train": (0, count - 2 * tenth),
            "validation": (count - 2 * tenth, count - tenth),
            "held_out": (count - tenth, count),
        }
        return np.mgrid[slice(*bounds[split]), : length - DRAFT_LENGTH - 1].reshape(2, -1).T

    def batch(self, anchors: Int[np.ndarray, "B 2"]) -> DraftBatch:
        window, drafted = self._drafted(anchors)
        ids, logp, tail_mass, _ = self.teacher
        return DraftBatch(
            hidden=self.hidden[anchors[:, 0], anchors[:, 1]],
            previous=self.tokens[window, drafted - 1],
            labels=self.tokens[window, drafted],
            teacher=TeacherTopK(*(field[window, drafted] for field in (ids, logp, tail_mass))),
        )

    def verifier_hidden(self, anchors: Int[np.ndarray, "B 2"]) -> Float[np.ndarray, "B 5 D"]:
        """The states from which the teacher predicts each drafted token."""
        window, drafted = self._drafted(anchors)
        return np.asarray(self.hidden[window, drafted - 1])

    @staticmethod
    def _drafted(anchors: Int[np.ndarray, "B 2"]) -> tuple[NDArray[Any], NDArray[Any]]:
        return anchors[:, :1], anchors[:, 1:] + 2 + np.arange(DRAFT_LENGTH)


def spread_windows(
    text: str, tokenizer: Any, windows: int, length: int
) -> Int[np.ndarray, "windows length"]:
    piece = _MOST_CHARACTERS_IN_A_TOKEN * length
    if len(text) > windows * piece > 0:  # tokenizing all of it would take gigabytes
        starts = np.linspace(0, len(text) - piece, windows).astype(int)
        rows = (tokenizer(text[at : at + piece], verbose=False).input_ids for at in starts)
        ids = np.array([row[-length:] for row in rows if len(row) >= length], np.int32).ravel()
    else:
        ids = np.array(tokenizer(text, verbose=False).input_ids, np.int32)
    available = len(ids) // length
    if min(available, windows) < _FEWEST_WINDOWS:
        raise ValueError(
            f"the run needs {_FEWEST_WINDOWS} or more windows of {length} tokens; "
            f"the text has {len(ids)} tokens and --windows is {windows}"
        )
    chosen = np.linspace(0, available - 1, min(windows, available)).round().astype(int)
    return ids[: available * length].reshape(available, length).take(chosen, axis=0)


def build_corpus(
    text: str, model_name: str, *, windows: int, length: int, k: int, caches: Path
) -> Corpus:
    """Run the teacher over up to `windows` windows, evenly spread through the text."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokens = spread_windows(text, tokenizer, windows, length)
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)
    head = model.get_output_embeddings().weight
    inputs = torch.as_tensor(tokens, device=model.device).long()
    plain_logits = model.base_model(inputs[:1]).last_hidden_state @ head.T
    if not torch.allclose(plain_logits, model(inputs[:1]).logits, atol=1e-2):
        raise ValueError(
            f"{model_name} scales, caps or biases its logits; "
            "this experiment needs a teacher whose logits are hidden @ head.T"
        )

    digest = hashlib.sha256(repr((model_name, k, length)).encode() + tokens.tobytes()).hexdigest()
    cache = cache_teacher(model, progress(tokens, "Caching the teacher"), caches / digest[:16], k=k)
    fields: Any = zip(*(sequence.teacher for sequence in cache), strict=True)
    hidden = [
        model.base_model(batch).last_hidden_state.cpu()
        for batch in progress(inputs.split(8), "Hidden states")
    ]
    return Corpus(
        tokens, torch.cat(hidden).numpy(), TeacherTopK(*map(np.stack, fields)), head.cpu().numpy()
    )
