"""The multiple-gradient descent algorithm."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    curved,
    noise,
    over,
    polar,
)
from jax_impl.balance._combiners._nonnegative import minimise
from twinspec.balance import CombinerContext


@jax.jit
def mgda(gram: Matrix) -> Vector:
    """Désidéri (2012): the shortest vector in the gradients' convex hull, found exactly.

    It is `x / sum(x)` for the `x >= 0` that minimises `x' gram x / 2 - sum(x)`.
    """
    norms, cosines = polar(gram)
    shortness = over(norms.min(), norms)
    solved = minimise(curved(cosines, noise(gram)), shortness) * shortness
    shares = jnp.where(norms.min() > 0, solved, (norms == 0).astype(norms.dtype))
    return (shares / shares.sum()).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    """A row of padding would be the shortest gradient, so it is made long."""
    padding = jnp.where(jnp.arange(len(gram)) < context.members, 0, 1e30)
    return jnp.asarray(mgda(gram + jnp.diag(padding.astype(gram.dtype))))
