"""Packs each row's unmasked tokens into the chunks that they belong to, and unpacks them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def unmasked_first(mask: Bool[Array, "B T"]) -> Int[Array, "B T"]:
    """Each row's positions: the unmasked ones in their order, then zeros."""
    return jax.vmap(lambda row: jnp.flatnonzero(row, size=len(row)))(mask)


def pick(
    x: Shaped[Array, "B T *rest"], index: Int[Array, "B *n"], keep: Bool[Array, "B *n"]
) -> Shaped[Array, "B ..."]:
    """Gathers `x[row, index]`. Where `keep` is false it gives 0, whatever `x` and `index` hold."""
    index_or_end = jnp.where(keep, index, x.shape[1])
    take: Callable[..., Array] = jax.vmap(lambda row, i: row.at[i].get(mode="fill", fill_value=0))
    return take(jnp.asarray(x), index_or_end)


def restarts_of(segment_ids: Int[Array, "B T"], mask: Bool[Array, "B T"]) -> Bool[Array, "B T"]:
    """Where a document begins: the unmasked tokens whose id differs from the previous one's."""
    compacted = pick(segment_ids, unmasked_first(mask), jnp.ones_like(mask))
    before = pick(compacted, jnp.maximum(jnp.cumsum(mask, axis=1) - 2, 0), mask)
    return mask & (segment_ids != before)


class Layout(NamedTuple):
    """Where each token goes. Chunk 0 completes a row's open chunk, and a document starts a new one.

    Attributes:
        chunk: Each token's chunk. A masked token has that of the token before it.
        offset: Its index within that chunk, which is filled from the left.
        position: The next `MemoryState.position`.
    """

    chunk: Int[Array, "B T"]
    offset: Int[Array, "B T"]
    position: Int[Array, "B"]


def lay_out(
    mask: Bool[Array, "B T"],
    restarts: Bool[Array, "B T"] | None,
    position: Int[Array, "B"],
    chunk_size: int,
) -> Layout:
    rank = jnp.cumsum(mask, axis=1, dtype=position.dtype) - 1
    if restarts is None:
        chunk, offset = jnp.divmod(position[:, None] + rank, chunk_size)
        offset -= jnp.where(chunk == 0, position[:, None], 0)
        return Layout(jnp.maximum(chunk, 0), offset, (position + rank[:, -1] + 1) % chunk_size)
    # The rank that chunks are counted from.
    origin = jax.lax.cummax(jnp.where(restarts, rank, -position[:, None]), axis=1)
    elapsed = rank - origin
    starts_chunk = mask & (elapsed % chunk_size == 0) & (rank > 0)
    starts_chunk &= ~_shares_a_chunk(restarts, rank // chunk_size)
    offset = rank - jax.lax.cummax(jnp.where(starts_chunk, rank, 0), axis=1)
    chunk = jnp.cumsum(starts_chunk, axis=1, dtype=rank.dtype)
    return Layout(chunk, offset, (elapsed[:, -1] + 1) % chunk_size)


def _shares_a_chunk(restarts: Bool[Array, "B T"], window: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """The restarts that are neither the first nor the last in their window of `chunk_size` tokens.

    These start no chunk of their own, which bounds the cost of very short documents.
    """
    never = window.shape[1]
    earlier = jax.lax.cummax(jnp.where(restarts, window, -1), axis=1)
    later = jax.lax.cummin(jnp.where(restarts, window, never), axis=1, reverse=True)
    earlier = jnp.pad(earlier[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    later = jnp.pad(later[:, 1:], ((0, 0), (0, 1)), constant_values=never)
    return restarts & (earlier == later)


class Packing:
    """Moves arrays into a layout's chunks, and back.

    Attributes:
        filled: `[chunks, B, width]`, false for padding.
    """

    def __init__(self, mask: Bool[Array, "B T"], layout: Layout, chunks: int, width: int) -> None:
        self._mask, self._targets = mask, layout.chunk * width + layout.offset
        sources = sources_of(self._targets, mask, chunks * width)
        self._sources = sources.reshape(len(mask), chunks, width)
        self.filled = self._sources.swapaxes(0, 1) >= 0

    def pack(self, x: Shaped[Array, "B T *rest"]) -> Shaped[Array, "chunks B width *rest"]:
        return pick(x, self._sources, self._sources >= 0).swapaxes(0, 1)

    def unpack(self, x: Shaped[Array, "chunks B width *rest"]) -> Shaped[Array, "B T *rest"]:
        return pick(jax.lax.collapse(x.swapaxes(0, 1), 1, 3), self._targets, self._mask)


def sources_of(
    targets: Int[Array, "B T"], mask: Bool[Array, "B T"], length: int
) -> Int[Array, "B length"]:
    """Inverts `targets`: for each index, the unmasked token that goes there, or -1."""
    targets = jnp.where(mask, targets, length)
    sources = jnp.full((len(mask), length), -1)
    rows = jnp.arange(len(mask), dtype=targets.dtype)[:, None]
    return sources.at[rows, targets].set(jnp.arange(mask.shape[1])[None], mode="drop")
