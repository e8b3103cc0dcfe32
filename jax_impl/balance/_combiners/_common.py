"""Helpers that several combiners share."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl._dtypes import wide_dtype
from twinspec.balance import NOISE_ROUNDINGS

Vector = Float[Array, "m"]
Matrix = Float[Array, "m m"]

matmul = partial(jnp.matmul, precision="highest")


def norms_and_cosines(gram: Matrix) -> tuple[Vector, Matrix]:
    """Norms and cosines, in float32 or wider. A zero gradient is orthogonal to all."""
    gram = gram.astype(wide_dtype(gram))
    norms = jnp.sqrt(jnp.diagonal(gram))
    cosines = safe_divide(safe_divide(gram, norms[None]), norms[:, None])
    return norms, jnp.where(identity(gram) == 1, 1, cosines)


def noise_floor(gram: Matrix) -> float:
    return NOISE_ROUNDINGS * len(gram) * float(jnp.finfo(gram.dtype).eps)


def regularize(cosines: Matrix, floor: float) -> Matrix:
    """Raises each eigenvalue to at least `floor`, so that a solver cannot amplify rounding error."""
    values, vectors = jnp.linalg.eigh(cosines)
    return cosines + matmul(vectors * jnp.maximum(floor - values, 0)[None], vectors.T)


def identity(gram: Matrix) -> Matrix:
    return jnp.eye(len(gram), dtype=gram.dtype)


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Gives 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))
