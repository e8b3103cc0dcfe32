"""Unconflicting projection of gradients."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    matmul,
    noise_floor,
    norms_and_cosines,
    regularize,
    safe_divide,
)
from jax_impl.balance._combiners._nonnegative import minimise
from twinspec.balance import CombinerContext


@jax.jit
def upgrad(gram: Matrix) -> Vector:
    """UPGrad: averages the gradients, after projecting each so that it conflicts with none.

    For the weighted gradients `u_1, ..., u_m`:

        v_i    = the v nearest to u_i with dot(v, u_j) >= 0 for all j
        result = mean_i v_i

    Each projection is solved exactly, as `v_i = u_i + sum_j w_j * u_j` with the `w >= 0` that minimises
    its norm. The result is on the scale of a mean, not of a sum.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The gradients become `[0.5, 0.5]` and `[0, 1]`.

        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import upgrad
        >>> grads = jnp.array([[1.0, 0.0], [-1.0, 1.0]])
        >>> [round(x, 4) for x in (upgrad(grads @ grads.T) @ grads).tolist()]
        [0.25, 0.75]

    References:
        Quinton and Rey, [Jacobian Descent for Multi-Objective
        Optimization](https://arxiv.org/abs/2406.16232), 2024
    """
    norms, cosines = norms_and_cosines(gram)
    regularized = regularize(cosines, noise_floor(gram))
    added = jax.vmap(minimise, (None, 0))(regularized, -regularized)
    # A gradient with no conflict is left exact, without the rounding error of `regularized`.
    has_conflict = (cosines < 0).any(axis=1)
    extra = safe_divide(matmul(jnp.where(has_conflict, norms, 0), added), norms)
    return ((1 + extra) / len(gram)).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    """Rescales the mean to one over the active terms only."""
    return jnp.asarray(
        upgrad(gram) * (len(gram) / jnp.maximum(context.num_active, 1).astype(gram.dtype))
    )
