"""Fills a teacher cache from a Hugging Face causal language model."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_impl._modes import evaluating
from torch_impl.distill import TeacherTopK, teacher_top_k
from torch_impl.hf._digest import model_digest
from torch_impl.hf._distillation.padding import SpecialIds
from torch_impl.hf._layout import input_device
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo, stored_tokens

_CHUNK_ROWS = 256  # positions whose logits are converted to float32 at a time


def cache_teacher(
    model: Any,
    sequences: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    k: int = 20,
    temperature: float = 1.0,
    name: str | None = None,
    batch_positions: int = 1024,
) -> TeacherCache:
    """Run a teacher over token sequences, and store its top `k` log-probabilities at each position.

    Row `t` of a cached sequence is the teacher's distribution for token `t`, so row 0 is empty.
    Calling this again with the same arguments resumes an interrupted run.

    Args:
        model: A causal model of `transformers`, on any device. It runs in evaluation mode.
        sequences: Sequences of token ids, without padding. Their lengths may differ.
        folder: Where to write the cache.
        k: How many tokens to keep at each position. The rest is stored as one tail mass.
        temperature: Divides the logits before the softmax. It cannot be changed afterwards.
        name: The teacher's name in the manifest. By default, the name that it was loaded from.
        batch_positions: The most positions in one forward pass, padding included. A longer sequence
            runs alone.

    Returns:
        The finished cache, open for reading.

    Raises:
        TypeError: If `model` has no language-model head, or a sequence is not tokenized.
        ValueError: If a sequence is padded or exceeds the model's context or vocabulary, or `folder`
            holds a cache of another teacher or of other weights.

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
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        raise TypeError(
            f"model is a {type(model).__name__} without an output head; "
            "load it with AutoModelForCausalLM"
        )
    info = TeacherInfo(
        model=name or model.name_or_path or type(model).__name__,
        vocab_size=len(head.weight),
        k=k,
        temperature=temperature,
        weights=model_digest(model),
    )
    config = model.config.get_text_config()
    special, context = (
        SpecialIds.of(config),
        getattr(config, "max_position_embeddings", None) or math.inf,
    )

    with TeacherCacheWriter(folder, info) as writer, evaluating(model), torch.no_grad():

        def store(batch: list[Tensor]) -> None:
            inputs = pad_sequence(batch, batch_first=True).to(input_device(model))
            mask = pad_sequence([torch.ones_like(tokens) for tokens in batch], batch_first=True)
            output = model(input_ids=inputs, attention_mask=mask.to(inputs), use_cache=False)
            for tokens, rows in zip(batch, output.logits, strict=True):
                writer.append(tokens, _top_k(rows[: len(tokens)], info))

        texts = (
            _tokens(sequence, index, info, context, special)
            for index, sequence in enumerate(sequences)
        )
        for batch in _batches(itertools.filterfalse(writer.skip_stored, texts), batch_positions):
            store(batch)
    return TeacherCache(folder)


def _tokens(
    sequence: Any, index: int, info: TeacherInfo, context: float, special: SpecialIds
) -> Int[Tensor, "T"]:
    if isinstance(sequence, str | Mapping):
        raise TypeError(
            f"sequence {index} is a {type(sequence).__name__}; pass the tokenizer's input_ids"
        )
    try:
        tokens = stored_tokens(sequence.cpu() if isinstance(sequence, Tensor) else sequence, info)
        special.refuse_padding(torch.from_numpy(tokens), "pass the texts without padding")
    except ValueError as error:
        raise ValueError(f"sequence {index}: {error}") from None
    if len(tokens) > context:
        raise ValueError(
            f"sequence {index} has {len(tokens)} tokens; split it to fit the context of {context}"
        )
    return torch.from_numpy(tokens).long()


def _batches(sequences: Iterable[Int[Tensor, "T"]], positions: int) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    longest = 0
    for tokens in sequences:
        if batch and max(longest, len(tokens)) * (len(batch) + 1) > positions:
            yield batch
            batch, longest = [], 0
        batch.append(tokens)
        longest = max(longest, len(tokens))
    if batch:
        yield batch


def _top_k(logits: Float[Tensor, "T V"], info: TeacherInfo) -> TeacherTopK[Tensor]:
    parts = [teacher_top_k(x, info.k, info.temperature)[:3] for x in logits.split(_CHUNK_ROWS)]
    # Logits at t describe token t + 1, so the first token has no teacher.
    ids, logp, tail_mass = (torch.cat(part).roll(1, 0).cpu() for part in zip(*parts, strict=True))
    return TeacherTopK(ids, logp, tail_mass, present=torch.arange(len(ids)) > 0)
