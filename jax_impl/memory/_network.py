"""The memory network `M(x; W)`, and its gradient with respect to `W`, written out by hand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jax_impl._dtypes import wide_dtype
from twinspec.memory import LENGTH_EPSILON

Weights = Sequence[Float[Array, "B d_in d_out"]]


def read(x: Float[Array, "B T Dk"], weights: Weights) -> Float[Array, "B T Dv"]:
    """`M(x; W)`: an MLP without biases, with SiLU between its layers."""
    for layer in weights[:-1]:
        x = jax.nn.silu(x @ layer)
    return x @ weights[-1]


class Factors(NamedTuple):
    """A gradient with respect to `W`, in factored form.

    Token `t`'s gradient for a layer is the outer product of row `t` of `inputs` and of `errors`.

    Attributes:
        inputs: Each layer's input.
        errors: The gradient with respect to each layer's output.
    """

    inputs: list[Float[Array, "B T d_in"]]
    errors: list[Float[Array, "B T d_out"]]


def gradient_factors(
    keys: Float[Array, "B T Dk"], weights: Weights, output_gradient: Callable[[Array], Array]
) -> Factors:
    """Backpropagates through `M(keys)`. `output_gradient` maps that output to the loss's gradient."""
    product = keys @ weights[0]
    if len(weights) == 1:
        return Factors([keys], [output_gradient(product)])
    sigmoid = jax.nn.sigmoid(product)
    later = gradient_factors(product * sigmoid, weights[1:], output_gradient)
    upstream = jnp.einsum("bto,bio->bti", later.errors[0], weights[1])
    error = upstream * sigmoid * (1 + product * (1 - sigmoid))  # times SiLU's derivative
    return Factors([keys, *later.inputs], [error, *later.errors])


def unit(x: Float[Array, "*n D"]) -> Float[Array, "*n D"]:
    """Scales the last axis to length 1."""
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + LENGTH_EPSILON)


def widen(x: ArrayLike) -> Array:
    """Upcasts to at least float32."""
    return jnp.asarray(x, wide_dtype(x))
