"""The multiple-gradient descent algorithm."""

import jax
import jax.numpy as jnp

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    noise_floor,
    norms_and_cosines,
    regularize,
    safe_divide,
)
from jax_impl.balance._combiners._nonnegative import minimise
from twinspec.balance import CombinerContext


@jax.jit
def mgda(gram: Matrix) -> Vector:
    """MGDA: finds the vector of least norm in the gradients' convex hull.

    For the weighted gradients `u_1, ..., u_m`:

        c      = argmin norm(sum_i c_i * u_i), subject to c >= 0 and sum(c) = 1
        result = sum_i c_i * u_i

    It is solved exactly, as `c = x / sum(x)` for the `x >= 0` that minimises `x @ gram @ x / 2 - sum(x)`.
    The result favours the smallest gradient, and is zero if any gradient is zero.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The coefficients are 0.8 for the smaller gradient and 0.2 for the larger.

        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import mgda
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> [round(x, 4) for x in (mgda(grads @ grads.T) @ grads).tolist()]
        [0.8, 0.4]

    References:
        Désidéri, [Multiple-gradient descent algorithm (MGDA) for multiobjective
        optimization](https://www.sciencedirect.com/science/article/pii/S1631073X12000738), 2012
    """
    norms, cosines = norms_and_cosines(gram)
    inverse_norms = safe_divide(norms.min(), norms)
    solved = minimise(regularize(cosines, noise_floor(gram)), inverse_norms) * inverse_norms
    unnormalized = jnp.where(norms.min() > 0, solved, (norms == 0).astype(norms.dtype))
    return (unnormalized / unnormalized.sum()).astype(gram.dtype)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    """A padding row would have the smallest norm, so it is given a huge one."""
    padding = jnp.where(jnp.arange(len(gram)) < context.num_active, 0, 1e30)
    return jnp.asarray(mgda(gram + jnp.diag(padding.astype(gram.dtype))))
