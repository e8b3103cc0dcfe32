"""What several weightings do."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from twinspec.balance import ADAM_BETAS, BalancerState, Observation

Vector = Float[Array, "terms"]


def scaled(state: BalancerState, now: Observation, factors: Vector) -> BalancerState:
    """With the weights `b * factors`, and carrying those factors."""
    return state._replace(weights=now.base * factors, carried=factors)


def relative(now: Observation, reference: Vector) -> Vector:
    """`L / |reference|`, and 1 where there is no reference yet."""
    return jnp.nan_to_num(jnp.where(reference == 0, 1, now.losses / abs(reference)))


def shares(ratios: Vector, active: Bool[Array, "terms"], temperature: float) -> Vector:
    """`m * softmax(ratios / temperature)` over the `m` active terms, and 0 for the others."""
    logits = jnp.nan_to_num(ratios / temperature)
    return active.sum(dtype=logits.dtype) * jax.nn.softmax(logits, where=active)


def blend(old: Vector, new: Vector, retention: float) -> Vector:
    return retention * old + (1 - retention) * new


def adam_direction(
    moments: Sequence[Vector], grads: Vector, active: Bool[Array, "terms"]
) -> tuple[Vector, tuple[Vector, ...]]:
    """Adam without an epsilon. `moments` are each term's count of steps, mean and root mean square."""
    (first, second), (counts, means, roots) = ADAM_BETAS, moments
    counts, means = counts + 1, blend(means, grads, first)
    roots = jnp.hypot(second**0.5 * roots, (1 - second) ** 0.5 * grads)
    mean_share, square_share = (-jnp.expm1(counts * math.log(beta)) for beta in ADAM_BETAS)
    directions = means / mean_share * jnp.sqrt(square_share) / roots
    pairs = zip((counts, means, roots), moments, strict=True)
    stepped = tuple(jnp.where(active, new, old) for new, old in pairs)
    return jnp.where(active & (roots > 0), directions, 0), stepped
