"""Fills a teacher cache from a JAX model."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_impl.distill._teacher import teacher_top_k
from twinspec.chat import SequenceReader, SpecialIds
from twinspec.checks import check_integer
from twinspec.distill import TeacherTopK
from twinspec.teacher_cache import TeacherCache, TeacherInfo
from twinspec.teacher_cache._filling import fill_cache

_MIN_LENGTH = 16


def cache_teacher(
    model: Callable[[Int[Array, "B T"]], Float[Array, "B T V"]],
    sequences: Iterable[Any] | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    k: int = 20,
    temperature: float = 1.0,
    name: str = "unknown",
    batch_positions: int = 1024,
    tokenizer: Any = None,
    max_length: int | None = None,
) -> TeacherCache:
    """Runs a teacher over some data, and stores its top `k` log-probabilities at each scored token.

    Row `t` of a cached sequence is the teacher's distribution for token `t`, so row 0 is empty.
    Calling this again with the same arguments resumes an interrupted run.

    Args:
        model: Maps tokens `[B, T]` to logits `[B, T, V]`, causally and without dropout. Rows are padded
            on the right, to a power of two and a fixed count, so a jitted model compiles few times.
        sequences: Lists of token ids, dictionaries with `input_ids` and perhaps `labels`, texts or
            conversations, or the path of a file of those. Only a conversation's answers are scored.
        folder: Where to write the cache.
        k: How many tokens to keep at each position. The rest is stored as one tail mass.
        temperature: Divides the logits before the softmax. It cannot be changed afterwards.
        name: The teacher's name in the manifest.
        batch_positions: The most positions in one forward pass, padding included. A longer sequence
            runs alone.
        tokenizer: The teacher's tokenizer from `transformers`, for texts and conversations.
        max_length: The model's context. A longer sequence is refused, and no row is padded beyond it.

    Returns:
        The finished cache, open for reading.

    Raises:
        ValueError: If `model` does not return logits, a sequence is invalid, or `folder` holds a
            cache of another teacher.

    Examples:
        >>> import jax
        >>> from jax_impl.distill import cache_teacher
        >>> table = jax.random.normal(jax.random.key(0), (50, 50))  # a bigram model
        >>> rows = [[3, 1, 4, 1], {"input_ids": [5, 9, 2], "labels": [-100, -100, 2]}]
        >>> cache = cache_teacher(lambda tokens: table[tokens], rows, "cache", k=5)
        >>> cache.batch([0, 1], length=4).mask.astype(int).tolist()
        [[1, 1, 1, 0], [0, 1, 0, 0]]
    """
    if max_length is not None:
        check_integer("max_length", max_length, 1)
    context = max_length or math.inf

    def padded_length(length: int) -> int:
        return int(min(context, max(_MIN_LENGTH, 1 << (length - 1).bit_length())))

    def logits(tokens: Int[np.ndarray, "B T"]) -> Float[Array, "B T V"]:
        result = model(jnp.asarray(tokens))
        if getattr(result, "shape", ())[:-1] != tokens.shape:
            found = list(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise ValueError(
                f"model returned {found} for tokens of shape {list(tokens.shape)}; it must return "
                "the logits of every position"
            )
        return result

    def top_k(
        tokens: Int[np.ndarray, "B T"], _: Any, selected: Bool[np.ndarray, "B T-1"]
    ) -> TeacherTopK[Any]:
        rows, length = tokens.shape
        padded = np.pad(tokens, ((0, max(0, batch_positions // length - rows)), (0, 0)))
        teacher = teacher_top_k(logits(padded), k, temperature)
        return TeacherTopK(*(np.asarray(x)[:rows, :-1][selected] for x in teacher[:3]))

    vocabulary = logits(np.zeros((1, padded_length(1)), np.int32)).shape[-1]
    info = TeacherInfo(model=name, vocab_size=vocabulary, k=k, temperature=temperature)
    reader = SequenceReader(tokenizer=tokenizer, context=context, special=SpecialIds.of(tokenizer))
    return fill_cache(
        top_k, reader.read_all(sequences), folder, info, batch_positions, padded_length
    )
