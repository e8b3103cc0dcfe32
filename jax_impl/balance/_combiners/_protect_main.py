"""Projection against the main gradient alone."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Int

from jax_impl.balance._combiners._common import Matrix, Vector, safe_divide
from twinspec.balance import CombinerContext


@jax.jit
def protect_main(gram: Matrix, main: Int[ArrayLike, ""] = 0) -> Vector:
    """Sums the gradients, after removing from each one any component that opposes the main gradient.

    For the weighted gradients `u_1, ..., u_m`:

        v_i    = u_i - min(dot(u_i, u_main), 0) / dot(u_main, u_main) * u_main
        result = sum_i v_i

    This is the project's own one-sided variant of `pcgrad`, and has no paper. The main gradient is never
    changed, and if it is zero, nothing is projected.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.
        main: The main gradient's row.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The second gradient loses its -5, where a plain sum would give `[-4, 1]`.

        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import protect_main
        >>> grads = jnp.array([[1.0, 0.0], [-5.0, 1.0]])
        >>> [round(x, 4) for x in (protect_main(grads @ grads.T) @ grads).tolist()]
        [1.0, 1.0]
    """
    conflict = jnp.maximum(-gram[main], 0).sum()
    return jnp.ones_like(gram[0]).at[main].add(safe_divide(conflict, gram[main, main]))


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    return jnp.where(context.main >= 0, protect_main(gram, context.main), 1)
