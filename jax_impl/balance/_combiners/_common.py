"""What several combiners do."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl._dtypes import wide_dtype
from twinspec.balance import NOISE_ROUNDINGS

Vector = Float[Array, "m"]
Matrix = Float[Array, "m m"]

matmul = partial(jnp.matmul, precision="highest")


def polar(gram: Matrix) -> tuple[Vector, Matrix]:
    """Norms and cosines, in float32 or wider. A zero gradient is orthogonal to all."""
    gram = gram.astype(wide_dtype(gram))
    norms = jnp.sqrt(jnp.diagonal(gram))
    return norms, jnp.where(identity(gram) == 1, 1, over(over(gram, norms[None]), norms[:, None]))


def noise(gram: Matrix) -> float:
    return NOISE_ROUNDINGS * len(gram) * float(jnp.finfo(gram.dtype).eps)


def curved(cosines: Matrix, least: float) -> Matrix:
    """The cosines, but never so flat that rounding error passes for a direction."""
    values, vectors = jnp.linalg.eigh(cosines)
    return cosines + matmul(vectors * jnp.maximum(least - values, 0)[None], vectors.T)


def identity(gram: Matrix) -> Matrix:
    return jnp.eye(len(gram), dtype=gram.dtype)


def over(part: Array, whole: Array) -> Array:
    """0 where the divisor is 0."""
    return jnp.where(whole == 0, 0, part / jnp.where(whole == 0, 1, whole))
