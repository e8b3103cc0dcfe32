"""Fills a teacher cache from a Hugging Face causal language model."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from torch_impl.hf._digest import model_digest
from torch_impl.hf._distillation.headless import LiveTeacher
from torch_impl.hf._layout import context_length
from twinspec.chat import SequenceReader, SpecialIds
from twinspec.teacher_cache import TeacherCache, TeacherInfo
from twinspec.teacher_cache._filling import fill_cache


def cache_teacher(
    model: Any,
    sequences: Iterable[Any] | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    k: int = 20,
    temperature: float = 1.0,
    name: str | None = None,
    batch_positions: int = 1024,
    tokenizer: Any = None,
) -> TeacherCache:
    """Run a teacher over some data, and store its top `k` log-probabilities at each scored token.

    Row `t` of a cached sequence is the teacher's distribution for token `t`, so row 0 is empty.
    Calling this again with the same arguments resumes an interrupted run.

    Args:
        model: A causal model of `transformers`, on any device. It runs in evaluation mode.
        sequences: Lists of token ids, dictionaries with `input_ids` and perhaps `labels`, texts or
            conversations, a `ChatDataset`, or the path of a file of records. Only a conversation's
            answers are scored, and the cache remembers which tokens those are.
        folder: Where to write the cache.
        k: How many tokens to keep at each position. The rest is stored as one tail mass.
        temperature: Divides the logits before the softmax. It cannot be changed afterwards.
        name: The teacher's name in the manifest. By default, the name that it was loaded from.
        batch_positions: The most positions in one forward pass, padding included. A longer sequence
            runs alone.
        tokenizer: The teacher's tokenizer, for texts and conversations.

    Returns:
        The finished cache, open for reading.

    Raises:
        TypeError: If `model` has no language-model head.
        ValueError: If a sequence is malformed or exceeds the model's context or vocabulary, or
            `folder` holds a cache of another teacher or of other weights.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import cache_teacher
        >>> teacher = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> cache = cache_teacher(teacher, [[3, 1, 4, 1], [5, 9]], "cache", k=5)
        >>> len(cache), cache[0].teacher.ids.shape
        (2, (4, 5))
        >>> cache[0].teacher.ids[0].tolist()  # nothing predicts the first token
        [-1, -1, -1, -1, -1]
    """
    teacher = LiveTeacher(model, k, temperature)
    info = TeacherInfo(
        model=name or model.name_or_path or type(model).__name__,
        vocab_size=teacher.vocabulary,
        k=k,
        temperature=temperature,
        weights=model_digest(model),
    )
    special = SpecialIds.of(model.config.get_text_config())
    reader = SequenceReader(tokenizer=tokenizer, context=context_length(model), special=special)

    def top_k(*arrays: Any) -> Any:
        tokens, attended, selected = map(torch.from_numpy, arrays)
        return teacher({"input_ids": tokens.long(), "attention_mask": attended.long()}, selected)

    return fill_cache(top_k, reader.read_all(sequences), folder, info, batch_positions)
