"""Conflict-free inverse gradients."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    matmul,
    noise_floor,
    norms_and_cosines,
    safe_divide,
)
from twinspec.balance import CombinerContext


@jax.jit
def config(gram: Matrix) -> Vector:
    """ConFIG: projects the gradients' sum onto the direction that has the same cosine with all of them.

    For the weighted gradients `u_1, ..., u_m`:

        U      = the matrix with rows u_i / norm(u_i)
        d      = pinv(U) @ ones(m)
        result = dot(sum_i u_i, d) / dot(d, d) * d

    Zero gradients are left out. If no direction has equal cosines, `d` is the least-squares solution.
    For two opposite gradients the result is zero.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The result is at 45 degrees to both gradients, though one is three times as long.

        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import config
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> [round(x, 4) for x in (config(grads @ grads.T) @ grads).tolist()]
        [2.0, 2.0]

    References:
        Liu, Chu and Thuerey, [ConFIG: Towards Conflict-free Training of Physics Informed Neural
        Networks](https://arxiv.org/abs/2408.11104), 2025
    """
    norms, cosines = norms_and_cosines(gram)
    values, vectors = jnp.linalg.eigh(cosines)
    significant = (values > noise_floor(gram)).astype(values.dtype)
    targets = significant * matmul(jnp.sign(norms), vectors)  # the wanted cosines, by eigenvector
    direction = safe_divide(targets, significant * values)
    squared_length = (targets * direction).sum()
    length = (matmul(norms, vectors) * targets).sum() / squared_length
    length = jnp.where(squared_length > noise_floor(gram), length, 0)
    return safe_divide(length * matmul(vectors, direction), norms).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    return jnp.asarray(config(gram))
