"""Moves each row's unmasked tokens into the chunks that they belong to, and back."""

from collections.abc import Callable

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


class Packing:
    """Chunk 0 holds the tokens that fill up a row's open chunk. Every chunk is filled from the left.

    Attributes:
        filled: `[chunks, B, width]`: which places hold a token.
    """

    def __init__(
        self, mask: Bool[Array, "B T"], position: Int[Array, "B"], chunk_size: int, chunks: int
    ) -> None:
        rows, length = mask.shape
        width = min(chunk_size, length)
        taken = jnp.cumsum(mask, axis=1, dtype=position.dtype)
        chunk, place = jnp.divmod(position[:, None] + taken - 1, chunk_size)
        self._mask = mask
        self._places = chunk * width + place - jnp.where(chunk == 0, position[:, None], 0)
        targets = jnp.where(mask, self._places, chunks * width)
        sources = (
            jnp.full((rows, chunks * width), -1)
            .at[jnp.arange(rows)[:, None], targets]
            .set(jnp.arange(length)[None], mode="drop")
        )
        self._sources = sources.reshape(rows, chunks, width)
        self.filled = self._sources.swapaxes(0, 1) >= 0

    def pack(self, x: Shaped[Array, "B T *rest"]) -> Shaped[Array, "chunks B width *rest"]:
        return pick(x, self._sources, self._sources >= 0).swapaxes(0, 1)

    def unpack(self, chunks: Shaped[Array, "chunks B width *rest"]) -> Shaped[Array, "B T *rest"]:
        return pick(jax.lax.collapse(chunks.swapaxes(0, 1), 1, 3), self._places, self._mask)
