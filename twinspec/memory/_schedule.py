"""How many chunks a scan can take, and whose weights it keeps for the backward pass."""

import math
from collections.abc import Sequence
from typing import Any

_KEPT_NUMBERS = 1 << 27  # 512 MiB of float32


def most_chunks(length: int, chunk_size: int, *, aligned: bool, packed: bool) -> int:
    """For a compiled program, which cannot see the positions or the segment ids.

    Among `chunk_size` packed tokens at most three open a chunk: one that continues a document, the
    first to begin one, and the last. The documents between those two share the first one's chunk.
    """
    if packed:
        return min(length, 3 * math.ceil(length / chunk_size) + (not aligned))
    return math.ceil((length + (0 if aligned else chunk_size - 1)) / chunk_size)


def checkpoint_stride(chunks: int, weights: Sequence[Any], recompute: bool) -> int:
    """The backward pass gets every so many chunks' `W` and `S`, and works out those between."""
    numbers = 2 * chunks * sum(math.prod(layer.shape) for layer in weights)
    return math.isqrt(chunks) if recompute or numbers > _KEPT_NUMBERS else 1
