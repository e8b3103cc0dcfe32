"""Keeps the logits' gradient within float16's range, whatever the weights.

The divisor and any loss scale apply only afterwards, so as it comes it may underflow or overflow.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

_PEAK_EXPONENT, _LEAST_EXPONENT = 15, -100


def row_scales(d_logits: Float[Array, "C V"]) -> Float[Array, "C 1"]:
    """Powers of two, which round nothing. Over its own, each row reaches the top of the range."""
    peaks = jnp.maximum(abs(d_logits).max(-1, keepdims=True), 2.0**_LEAST_EXPONENT)
    return jnp.ldexp(jnp.ones_like(peaks), jnp.frexp(peaks)[1] - _PEAK_EXPONENT)
