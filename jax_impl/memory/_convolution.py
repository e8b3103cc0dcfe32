"""The layer's causal convolution, over each document's unmasked tokens alone."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_impl.memory._packing import pick, restarts_of, unmasked_first


@jax.jit
@jax.checkpoint  # or else each tap keeps a copy of `x`
def convolve(
    x: Float[Array, "rows T D"],
    taps: Float[Array, "rows taps D"],
    recent: Float[Array, "rows taps-1 D"],
    mask: Bool[Array, "rows T"] | None,
    segment_ids: Int[Array, "rows T"] | None,
) -> tuple[Float[Array, "rows T D"], Float[Array, "rows taps-1 D"]]:
    """`recent` holds the inputs before `x`. Also returns the next one."""
    length, gap = x.shape[1], recent.shape[1]
    everywhere = jnp.ones(x.shape[:2], bool)
    taken = everywhere if mask is None else mask
    if mask is not None:
        x = pick(x, unmasked_first(mask), everywhere)
    line = jnp.concatenate([recent, x], axis=1)
    inputs = [line[:, tap : tap + length] for tap in range(gap + 1)]
    latest = jax.vmap(partial(jax.lax.dynamic_slice_in_dim, slice_size=gap))
    counts = taken.sum(axis=1)
    recent = latest(line, counts)
    if segment_ids is not None:
        real = jnp.arange(length)[None] < counts[:, None]
        restarts = pick(restarts_of(segment_ids, taken), unmasked_first(taken), real)
        document = jnp.pad(jnp.cumsum(restarts, axis=1), ((0, 0), (gap, 0)))[..., None]
        inputs = [
            jnp.where(document[:, tap : tap + length] == document[:, gap:], shifted, 0)
            for tap, shifted in enumerate(inputs)
        ]
        recent = jnp.where(latest(document, counts) == document[:, -1:], recent, 0)
    first, *others = (taps[:, tap, None] * shifted for tap, shifted in enumerate(inputs))
    mixed = sum(others, first)
    return mixed if mask is None else pick(mixed, jnp.cumsum(mask, axis=1) - 1, mask), recent
