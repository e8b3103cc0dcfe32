"""Helpers that several weightings share."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from twinspec.balance import ADAM_BETAS, BalancerState, Observation

Vector = Float[Array, "terms"]


def with_factors(state: BalancerState, current: Observation, factors: Vector) -> BalancerState:
    """Returns the state with the weights `b * factors`, and with those factors as `carried`."""
    return state._replace(weights=current.base * factors, carried=factors)


def loss_ratios(current: Observation, reference: Vector) -> Vector:
    """`L / |reference|`, and 1 where there is no reference yet."""
    return jnp.nan_to_num(jnp.where(reference == 0, 1, current.losses / abs(reference)))


def scaled_softmax(ratios: Vector, active: Bool[Array, "terms"], temperature: float) -> Vector:
    """`m * softmax(ratios / temperature)` over the `m` active terms, and 0 for the others."""
    logits = jnp.nan_to_num(ratios / temperature)
    return active.sum(dtype=logits.dtype) * jax.nn.softmax(logits, where=active)


def moving_average(old: Vector, new: Vector, retention: float) -> Vector:
    return retention * old + (1 - retention) * new


def adam_direction(
    moments: Sequence[Vector], grads: Vector, active: Bool[Array, "terms"]
) -> tuple[Vector, tuple[Vector, ...]]:
    """Adam without an epsilon. `moments` holds each term's step count, mean and root mean square."""
    (first, second), (counts, means, roots) = ADAM_BETAS, moments
    counts, means = counts + 1, moving_average(means, grads, first)
    roots = jnp.hypot(second**0.5 * roots, (1 - second) ** 0.5 * grads)
    mean_correction, square_correction = (
        -jnp.expm1(counts * math.log(beta)) for beta in ADAM_BETAS
    )
    directions = means / mean_correction * jnp.sqrt(square_correction) / roots
    pairs = zip((counts, means, roots), moments, strict=True)
    stepped = tuple(jnp.where(active, new, old) for new, old in pairs)
    return jnp.where(active & (roots > 0), directions, 0), stepped
