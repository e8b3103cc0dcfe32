"""The layer's causal depthwise convolution, which sees only a document's unmasked tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_impl.memory._packing import pick, restarts_of, unmasked_first


@jax.jit
@jax.checkpoint  # otherwise each tap saves a copy of `x`
def convolve(
    x: Float[Array, "rows T D"],
    taps: Float[Array, "rows taps D"],
    recent: Float[Array, "rows taps-1 D"],
    mask: Bool[Array, "rows T"] | None,
    segment_ids: Int[Array, "rows T"] | None,
) -> tuple[Float[Array, "rows T D"], Float[Array, "rows taps-1 D"]]:
    """Returns the output and the next `recent`, which holds the inputs that precede `x`."""
    length, context = x.shape[1], recent.shape[1]
    everywhere = jnp.ones(x.shape[:2], bool)
    unmasked = everywhere if mask is None else mask
    if mask is not None:  # compact the unmasked tokens
        x = pick(x, unmasked_first(mask), everywhere)
    padded = jnp.concatenate([recent, x], axis=1)
    inputs = [padded[:, tap : tap + length] for tap in range(context + 1)]
    last_inputs = jax.vmap(partial(jax.lax.dynamic_slice_in_dim, slice_size=context))
    counts = unmasked.sum(axis=1)
    recent = last_inputs(padded, counts)
    if segment_ids is not None:  # zero the inputs that belong to an earlier document
        is_token = jnp.arange(length)[None] < counts[:, None]
        restarts = pick(restarts_of(segment_ids, unmasked), unmasked_first(unmasked), is_token)
        document = jnp.pad(jnp.cumsum(restarts, axis=1), ((0, 0), (context, 0)))[..., None]
        inputs = [
            jnp.where(document[:, tap : tap + length] == document[:, context:], shifted, 0)
            for tap, shifted in enumerate(inputs)
        ]
        recent = jnp.where(last_inputs(document, counts) == document[:, -1:], recent, 0)
    y = _depthwise(inputs, taps)
    if mask is not None:
        y = pick(y, jnp.cumsum(mask, axis=1) - 1, mask)
    return y, recent


def _depthwise(
    inputs: list[Float[Array, "rows T D"]], taps: Float[Array, "rows taps D"]
) -> Float[Array, "rows T D"]:
    """`inputs` holds the shifted sequence that each tap sees."""
    first, *others = (taps[:, tap, None] * shifted for tap, shifted in enumerate(inputs))
    return sum(others, first)
