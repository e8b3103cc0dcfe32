"""Projecting conflicting gradients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jax_impl.balance._combiners._common import Matrix, Vector, identity, safe_divide
from jax_impl.balance._random import random_permutations
from twinspec.balance import CombinerContext


@jax.jit
def pcgrad(gram: Matrix, orders: Int[ArrayLike, "m m"] | None = None) -> Vector:
    """PCGrad: sums the gradients, after projecting each off the others that it conflicts with.

    For the weighted gradients `u_1, ..., u_m`:

        v_i = u_i
        for each j in orders[i] other than i:
            v_i = v_i - min(dot(v_i, u_j), 0) / dot(u_j, u_j) * u_j
        result = sum_i v_i

    A zero `u_j` is skipped. A `Balancer` draws new orders at each step, from its seed and the step.

    Args:
        gram: The Gram matrix of the gradients, `gram[i, j] = dot(u_i, u_j)`, of shape `[m, m]`.
        orders: For each gradient, a permutation of the `m` rows. By default each is `0, ..., m - 1`.

    Returns:
        Coefficients `c` of shape `[m]`, in the dtype of `gram`, such that `result = sum_i c[i] * u_i`.

    Examples:
        The gradients become `[0.5, 0.5]` and `[0, 1]`.

        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import pcgrad
        >>> grads = jnp.array([[1.0, 0.0], [-1.0, 1.0]])
        >>> [round(x, 4) for x in (pcgrad(grads @ grads.T) @ grads).tolist()]
        [0.5, 1.5]

    References:
        Yu, Kumar, Gupta, Levine, Hausman and Finn, [Gradient Surgery for Multi-Task
        Learning](https://arxiv.org/abs/2001.06782), 2020
    """
    indices = jnp.arange(len(gram))
    order_table = jnp.tile(indices, (len(gram), 1)) if orders is None else jnp.asarray(orders)

    def project(mixtures: Matrix, others: Int[Array, "m"]) -> tuple[Matrix, None]:
        dots = (mixtures * gram[others]).sum(axis=1)
        conflict = jnp.where(others == indices, 0, jnp.maximum(-dots, 0))
        return mixtures.at[indices, others].add(safe_divide(conflict, gram[others, others])), None

    return jax.lax.scan(project, identity(gram), order_table.T)[0].sum(axis=0)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    orders = random_permutations(context.seed, context.step, context.num_active, len(gram))
    return jnp.asarray(pcgrad(gram, orders))
