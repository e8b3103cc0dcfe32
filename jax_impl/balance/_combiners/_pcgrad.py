"""Projecting conflicting gradients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jax_impl.balance._combiners._common import (
    Matrix,
    Vector,
    identity,
    over,
)
from jax_impl.balance._draws import visiting_orders
from twinspec.balance import CombinerContext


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
        return mixtures.at[everyone, others].add(over(opposition, gram[others, others])), None

    return jax.lax.scan(meet, identity(gram), visits.T)[0].sum(axis=0)


def coefficients(gram: Matrix, context: CombinerContext) -> Vector:
    orders = visiting_orders(context.seed, context.step, context.members, len(gram))
    return jnp.asarray(pcgrad(gram, orders))
