"""The loop that fills a cache from a model of either framework: batching, shifting and resuming."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from twinspec.chat import TokenSequence
from twinspec.checks import check_integer
from twinspec.distill import EMPTY_SLOT, TeacherTopK
from twinspec.teacher_cache._manifest import TeacherInfo
from twinspec.teacher_cache._reader import TeacherCache
from twinspec.teacher_cache._rows import stored_tokens
from twinspec.teacher_cache._writer import TeacherCacheWriter

# Takes tokens that are padded on the right, their attention mask, and the positions whose next token
# is scored. It returns the teacher's rows at those positions, on the host.
Teacher = Callable[
    [Int[np.ndarray, "B T"], Bool[np.ndarray, "B T"], Bool[np.ndarray, "B T-1"]], TeacherTopK[Any]
]


def fill_cache(
    teacher: Teacher,
    sequences: Iterable[TokenSequence],
    folder: str | os.PathLike[str],
    info: TeacherInfo,
    batch_positions: int,
    padded_length: Callable[[int], int] = int,
) -> TeacherCache:
    """Stores the teacher's rows for the sequences that `folder` does not hold yet."""
    check_integer("batch_positions", batch_positions, 1)
    with TeacherCacheWriter(folder, info) as writer:
        missing = (x for x in _in_vocabulary(sequences, info) if not writer.skip_stored(*x))
        for batch, length in _batches(missing, batch_positions, padded_length):
            tokens, scored = (
                np.stack([np.pad(x, (0, length - len(x))) for x in field])
                for field in zip(*batch, strict=True)
            )
            attended = np.arange(length) < np.array([len(x.tokens) for x in batch])[:, None]
            rows = teacher(tokens, attended, scored[:, 1:])
            # The logits at t describe token t + 1, so the first token has no teacher.
            fields = []
            for field, fill in zip(map(np.asarray, rows[:3]), (EMPTY_SLOT, 0, 1), strict=True):
                fields.append(np.full((*tokens.shape, *field.shape[1:]), fill, field.dtype))
                fields[-1][:, 1:][scored[:, 1:]] = field
            for row, x in enumerate(batch):
                own = TeacherTopK(*(field[row, : len(x.tokens)] for field in fields))
                writer.append(x.tokens, own, x.scored)
    return TeacherCache(folder)


def _in_vocabulary(
    sequences: Iterable[TokenSequence], info: TeacherInfo
) -> Iterator[TokenSequence]:
    for index, sequence in enumerate(sequences):
        try:
            tokens = stored_tokens(sequence.tokens, info)
        except ValueError as error:
            raise ValueError(f"sequence {index}: {error}") from None
        yield sequence._replace(tokens=tokens)


def _batches(
    sequences: Iterable[TokenSequence], positions: int, padded_length: Callable[[int], int]
) -> Iterator[tuple[list[TokenSequence], int]]:
    batch: list[TokenSequence] = []
    longest = 0
    for sequence in sequences:
        length = padded_length(len(sequence.tokens))
        if batch and max(longest, length) * (len(batch) + 1) > positions:
            yield batch, longest
            batch, longest = [], 0
        batch.append(sequence)
        longest = max(longest, length)
    if batch:
        yield batch, longest
