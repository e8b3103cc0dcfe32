"""The memory's own network `M(x; W)`, and its gradient in `W`, written out by hand."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jax_impl._dtypes import wide_dtype
from twinspec.memory import LENGTH_EPSILON

Weights = Sequence[Float[Array, "B d_in d_out"]]


def read(x: Float[Array, "B T Dk"], weights: Weights) -> Float[Array, "B T Dv"]:
    for layer in weights[:-1]:
        x = jax.nn.silu(x @ layer)
    return x @ weights[-1]


def gradient_factors(
    keys: Float[Array, "B T Dk"], weights: Weights, output_gradient: Callable[[Array], Array]
) -> tuple[list[Float[Array, "B T d_in"]], list[Float[Array, "B T d_out"]]]:
    """Token `t`'s gradient in a layer is the outer product of the two results' rows `t`.

    `output_gradient` takes `M(keys)` to the loss's gradient in it.
    """
    product = keys @ weights[0]
    if len(weights) == 1:
        return [keys], [output_gradient(product)]
    sigmoid = jax.nn.sigmoid(product)
    inputs, errors = gradient_factors(product * sigmoid, weights[1:], output_gradient)
    error = (
        jnp.einsum("bto,bio->bti", errors[0], weights[1]) * sigmoid * (1 + product * (1 - sigmoid))
    )
    return [keys, *inputs], [error, *errors]


def unit(x: Float[Array, "*n D"]) -> Float[Array, "*n D"]:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + LENGTH_EPSILON)


def widen(x: ArrayLike) -> Array:
    return jnp.asarray(x, wide_dtype(x))
