"""From the Gram matrix of `m` gradients to the `m` coefficients of their combination.

Every rule reads only norms and cosines, so none depends on the gradients' scale.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jax_impl._dtypes import wide_dtype
from jax_impl.balance._nonnegative import minimise
from twinspec.balance import NOISE_ROUNDINGS

Vector = Float[Array, "m"]
Matrix = Float[Array, "m m"]

_matmul = partial(jnp.matmul, precision="highest")


@jax.jit
def protect_main(gram: Matrix, main: Int[ArrayLike, ""] = 0) -> Vector:
    """The sum, after each gradient that opposes the main one has lost its component along it.

    Example:
        >>> grads = jnp.array([[1.0, 0.0], [-5.0, 1.0]])
        >>> (protect_main(grads @ grads.T) @ grads).tolist()
        [1.0, 1.0]
    """
    opposition = jnp.maximum(-gram[main], 0).sum()
    return jnp.ones_like(gram[0]).at[main].add(_over(opposition, gram[main, main]))


@jax.jit
def pcgrad(gram: Matrix, orders: Int[ArrayLike, "m m"] | None = None) -> Vector:
    """Yu et al. (2020): each gradient loses its component along each other one that it opposes.

    Gradient `i` meets the others in the order `orders[i]`, by default as they stand. The results add.
    """
    everyone = jnp.arange(len(gram))
    visits = jnp.tile(everyone, (len(gram), 1)) if orders is None else jnp.asarray(orders)

    def meet(mixtures: Matrix, others: Int[Array, "m"]) -> tuple[Matrix, None]:
        dots = (mixtures * gram[others]).sum(axis=1)
        opposition = jnp.where(others == everyone, 0, jnp.maximum(-dots, 0))
        return mixtures.at[everyone, others].add(_over(opposition, gram[others, others])), None

    return jax.lax.scan(meet, _identity(gram), visits.T)[0].sum(axis=0)


@jax.jit
def upgrad(gram: Matrix) -> Vector:
    """Quinton and Rey (2024): the mean of the gradients, each projected so as to oppose none.

    The projection of `u_i` is `u_i + sum_j w_j u_j`, with the `w >= 0` that make it shortest.
    """
    norms, cosines = _polar(gram)
    curved = _curved(cosines, _noise(gram))
    added = jax.vmap(minimise, (None, 0))(curved, -curved)
    # A gradient that opposes none stays as it is, without the rounding of `curved`.
    opposed = (cosines < 0).any(axis=1)
    extra = _over(_matmul(jnp.where(opposed, norms, 0), added), norms)
    return ((1 + extra) / len(gram)).astype(gram.dtype)


@jax.jit
def config(gram: Matrix) -> Vector:
    """Liu et al. (2025): the direction with one cosine to all gradients, times the sum's part along it.

    Where there is no such direction it is the nearest by least squares, and 0 for two opposites.
    """
    norms, cosines = _polar(gram)
    values, vectors = jnp.linalg.eigh(cosines)
    real = (values > _noise(gram)).astype(values.dtype)
    along = real * _matmul(jnp.sign(norms), vectors)  # the wanted cosines, by eigenvector
    direction = _over(along, real * values)
    squared_length = (along * direction).sum()
    length = (_matmul(norms, vectors) * along).sum() / squared_length
    length = jnp.where(squared_length > _noise(gram), length, 0)
    return _over(length * _matmul(vectors, direction), norms).astype(gram.dtype)


@jax.jit
def mgda(gram: Matrix) -> Vector:
    """Désidéri (2012): the shortest vector in the gradients' convex hull, found exactly.

    It is `x / sum(x)` for the `x >= 0` that minimises `x' gram x / 2 - sum(x)`.
    """
    norms, cosines = _polar(gram)
    shortness = _over(norms.min(), norms)
    solved = minimise(_curved(cosines, _noise(gram)), shortness) * shortness
    shares = jnp.where(norms.min() > 0, solved, (norms == 0).astype(norms.dtype))
    return (shares / shares.sum()).astype(gram.dtype)


def _polar(gram: Matrix) -> tuple[Vector, Matrix]:
    """Norms and cosines, in float32 or wider. A zero gradient is orthogonal to all."""
    gram = gram.astype(wide_dtype(gram))
    norms = jnp.sqrt(jnp.diagonal(gram))
    return norms, jnp.where(
        _identity(gram) == 1, 1, _over(_over(gram, norms[None]), norms[:, None])
    )


def _noise(gram: Matrix) -> float:
    return NOISE_ROUNDINGS * len(gram) * float(jnp.finfo(gram.dtype).eps)


def _curved(cosines: Matrix, noise: float) -> Matrix:
    """The cosines, but never so flat that rounding error passes for a direction."""
    values, vectors = jnp.linalg.eigh(cosines)
    return cosines + _matmul(vectors * jnp.maximum(noise - values, 0)[None], vectors.T)


def _identity(gram: Matrix) -> Matrix:
    return jnp.eye(len(gram), dtype=gram.dtype)


def _over(part: Array, whole: Array) -> Array:
    """0 where the divisor is 0."""
    return jnp.where(whole == 0, 0, part / jnp.where(whole == 0, 1, whole))
