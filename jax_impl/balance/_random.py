"""Random draws that depend on `(seed, step, index)` alone, and not on JAX's settings."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from twinspec.balance import HASH_MULTIPLIERS, HASH_OFFSET


def random_bits(
    seed: int, step: Int[ArrayLike, ""], indices: Int[ArrayLike, "*n"]
) -> UInt32[Array, "*n"]:
    """32 bits for each index."""
    bits = jnp.zeros((), jnp.uint32)
    for word in (*map(np.uint32, divmod(seed, 2**32)), step, indices):
        bits = _mix(bits ^ jnp.asarray(word).astype(jnp.uint32))
    return bits


def bernoulli(seed: int, step: Int[ArrayLike, ""], probability: float) -> Bool[Array, ""]:
    """The step's one Bernoulli draw, from index 0."""
    return random_bits(seed, step, 0) // 2 < np.uint32(round(probability * 2**31))


def random_permutations(
    seed: int, step: Int[ArrayLike, ""], count: Any, size: int | None = None
) -> Int[Array, "size size"]:
    """Draws a permutation of the terms for each term, from the indices 1 to `count**2`.

    `count` may be traced. The padding, from `count` up to `size`, comes last in each.
    """
    rows, columns = jnp.indices((size or count,) * 2)
    bits = random_bits(seed, step, 1 + rows * count + columns)
    return jnp.lexsort((bits, columns >= count))


def _mix(bits: UInt32[Array, "*n"]) -> UInt32[Array, "*n"]:
    bits += np.uint32(HASH_OFFSET)
    for shift, multiplier in zip((16, 13), HASH_MULTIPLIERS, strict=True):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)
