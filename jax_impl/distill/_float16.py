"""Keeps the logits' gradient within float16's range, whatever the weights.

The divisor and any loss scale are applied later, so the raw gradient could underflow or overflow.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

_TARGET_EXPONENT, _MIN_EXPONENT = 15, -100


def row_scales(d_logits: Float[Array, "C V"]) -> Float[Array, "C 1"]:
    """Returns powers of two. Dividing by them is exact, and brings each row's maximum near 2^15."""
    row_max = jnp.maximum(abs(d_logits).max(-1, keepdims=True), 2.0**_MIN_EXPONENT)
    return jnp.ldexp(jnp.ones_like(row_max), jnp.frexp(row_max)[1] - _TARGET_EXPONENT)
