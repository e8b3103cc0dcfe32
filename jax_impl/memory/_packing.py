"""Moves each row's unmasked tokens into the chunks that they belong to, and back."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


def unmasked_first(mask: Bool[Array, "B T"]) -> Int[Array, "B T"]:
    """Each row's positions: the unmasked ones in their order, then the others."""
    return jax.vmap(lambda row: jnp.flatnonzero(row, size=len(row)))(mask)


def pick(
    x: Shaped[Array, "B T *rest"], index: Int[Array, "B *n"], keep: Bool[Array, "B *n"]
) -> Shaped[Array, "B ..."]:
    """`x[row, index]`, and 0 where `keep` is false, whatever stood there."""
    outside = jnp.where(keep, index, x.shape[1])
    take: Callable[..., Array] = jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))
    return take(jnp.asarray(x), outside)


def restarts_of(segment_ids: Int[Array, "B T"], mask: Bool[Array, "B T"]) -> Bool[Array, "B T"]:
    """The unmasked tokens whose id is not that of the unmasked token before them."""
    closed_up = pick(segment_ids, unmasked_first(mask), jnp.ones_like(mask))
    before = pick(closed_up, jnp.maximum(jnp.cumsum(mask, axis=1) - 2, 0), mask)
    return mask & (segment_ids != before)


class Layout(NamedTuple):
    """Chunk 0 holds the tokens that fill up a row's open chunk. Each document starts a new one.

    Attributes:
        chunk: Each token's; a masked one has that of the token before.
        place: Its place in that chunk, which is filled from the left.
        position: How many tokens of its last chunk each row then has taken.
    """

    chunk: Int[Array, "B T"]
    place: Int[Array, "B T"]
    position: Int[Array, "B"]


def lay_out(
    mask: Bool[Array, "B T"],
    restarts: Bool[Array, "B T"] | None,
    position: Int[Array, "B"],
    chunk_size: int,
) -> Layout:
    rank = jnp.cumsum(mask, axis=1, dtype=position.dtype) - 1
    if restarts is None:
        chunk, place = jnp.divmod(position[:, None] + rank, chunk_size)
        place -= jnp.where(chunk == 0, position[:, None], 0)
        return Layout(jnp.maximum(chunk, 0), place, (position + rank[:, -1] + 1) % chunk_size)
    age = rank - jax.lax.cummax(jnp.where(restarts, rank, -position[:, None]), axis=1)
    opens = mask & (age % chunk_size == 0) & (rank > 0)
    opens &= ~_shares_a_chunk(restarts, rank // chunk_size)
    place = rank - jax.lax.cummax(jnp.where(opens, rank, 0), axis=1)
    return Layout(jnp.cumsum(opens, axis=1, dtype=rank.dtype), place, (age[:, -1] + 1) % chunk_size)


def _shares_a_chunk(restarts: Bool[Array, "B T"], window: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """The restarts that are neither first nor last in their window, so that tiny documents stay cheap."""
    never = window.shape[1]
    earlier = jax.lax.cummax(jnp.where(restarts, window, -1), axis=1)
    later = jax.lax.cummin(jnp.where(restarts, window, never), axis=1, reverse=True)
    earlier = jnp.pad(earlier[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    later = jnp.pad(later[:, 1:], ((0, 0), (0, 1)), constant_values=never)
    return restarts & (earlier == later)


class Packing:
    """Moves arrays into a layout's chunks.

    Attributes:
        filled: `[chunks, B, width]`: which places hold a token.
    """

    def __init__(self, mask: Bool[Array, "B T"], layout: Layout, chunks: int, width: int) -> None:
        rows, length = mask.shape
        self._mask, self._places = mask, layout.chunk * width + layout.place
        targets = jnp.where(mask, self._places, chunks * width)
        sources = (
            jnp.full((rows, chunks * width), -1)
            .at[jnp.arange(rows, dtype=targets.dtype)[:, None], targets]
            .set(jnp.arange(length)[None], mode="drop")
        )
        self._sources = sources.reshape(rows, chunks, width)
        self.filled = self._sources.swapaxes(0, 1) >= 0

    def pack(self, x: Shaped[Array, "B T *rest"]) -> Shaped[Array, "chunks B width *rest"]:
        return pick(x, self._sources, self._sources >= 0).swapaxes(0, 1)

    def unpack(self, chunks: Shaped[Array, "chunks B width *rest"]) -> Shaped[Array, "B T *rest"]:
        return pick(jax.lax.collapse(chunks.swapaxes(0, 1), 1, 3), self._places, self._mask)
