"""How many chunks a scan can need, and which of them it saves for the backward pass."""

import math
from collections.abc import Sequence
from typing import Any

_MAX_SAVED_ELEMENTS = 1 << 27  # 512 MiB of float32


def most_chunks(length: int, chunk_size: int, *, aligned: bool, packed: bool) -> int:
    """An upper bound on a row's chunks, for a compiled program that cannot see positions or segment ids.

    Among `chunk_size` packed tokens, at most three start a chunk: one that continues a document, the
    first that begins one, and the last. The documents between those two share the first one's chunk.
    """
    if packed:
        return min(length, 3 * math.ceil(length / chunk_size) + (not aligned))
    return math.ceil((length + (0 if aligned else chunk_size - 1)) / chunk_size)


def checkpoint_stride(chunks: int, weights: Sequence[Any], recompute: bool) -> int:
    """Every so many chunks, `W` and `S` are saved. The backward pass recomputes those in between."""
    elements = 2 * chunks * sum(math.prod(layer.shape) for layer in weights)
    return math.isqrt(chunks) if recompute or elements > _MAX_SAVED_ELEMENTS else 1
