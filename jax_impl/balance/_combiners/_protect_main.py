"""Projection against the main gradient alone."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Int

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    over,
)
from twinspec.balance import CombinerContext


@jax.jit
def protect_main(gram: Matrix, main: Int[ArrayLike, ""] = 0) -> Vector:
    """The sum, after each gradient that opposes the main one has lost its component along it.

    Example:
        >>> grads = jnp.array([[1.0, 0.0], [-5.0, 1.0]])
        >>> (protect_main(grads @ grads.T) @ grads).tolist()
        [1.0, 1.0]
    """
    opposition = jnp.maximum(-gram[main], 0).sum()
    return jnp.ones_like(gram[0]).at[main].add(over(opposition, gram[main, main]))


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    return jnp.where(context.main >= 0, protect_main(gram, context.main), 1)
