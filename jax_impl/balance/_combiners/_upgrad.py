"""Unconflicting projection of gradients."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    curved,
    matmul,
    noise,
    over,
    polar,
)
from jax_impl.balance._combiners._nonnegative import minimise
from twinspec.balance import CombinerContext


@jax.jit
def upgrad(gram: Matrix) -> Vector:
    """Quinton and Rey (2024): the mean of the gradients, each projected so as to oppose none.

    The projection of `u_i` is `u_i + sum_j w_j u_j`, with the `w >= 0` that make it shortest.
    """
    norms, cosines = polar(gram)
    bent = curved(cosines, noise(gram))
    added = jax.vmap(minimise, (None, 0))(bent, -bent)
    # A gradient that opposes none stays as it is, without the rounding of `bent`.
    opposed = (cosines < 0).any(axis=1)
    extra = over(matmul(jnp.where(opposed, norms, 0), added), norms)
    return ((1 + extra) / len(gram)).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    """A mean over the active terms alone."""
    return jnp.asarray(
        upgrad(gram) * (len(gram) / jnp.maximum(context.members, 1).astype(gram.dtype))
    )
