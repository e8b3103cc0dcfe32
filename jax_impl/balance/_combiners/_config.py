"""Conflict-free inverse gradients."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    matmul,
    noise,
    over,
    polar,
)
from twinspec.balance import CombinerContext


@jax.jit
def config(gram: Matrix) -> Vector:
    """Liu et al. (2025): the direction with one cosine to all gradients, times the sum's part along it.

    Where there is no such direction it is the nearest by least squares, and 0 for two opposites.
    """
    norms, cosines = polar(gram)
    values, vectors = jnp.linalg.eigh(cosines)
    real = (values > noise(gram)).astype(values.dtype)
    along = real * matmul(jnp.sign(norms), vectors)  # the wanted cosines, by eigenvector
    direction = over(along, real * values)
    squared_length = (along * direction).sum()
    length = (matmul(norms, vectors) * along).sum() / squared_length
    length = jnp.where(squared_length > noise(gram), length, 0)
    return over(length * matmul(vectors, direction), norms).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    return jnp.asarray(config(gram))
