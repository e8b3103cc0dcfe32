"""Balancing by gradient norms."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import moving_average, with_factors
from twinspec.balance import BalancerState, GradientNorms, Observation


def update_weights(
    settings: GradientNorms, state: BalancerState, current: Observation
) -> BalancerState:
    factors = state.carried
    if current.norms is not None:
        ratios = current.norms.sum() / current.norms
        is_updated = settings.reads_gradients(current.step) & current.active
        is_updated &= jnp.isfinite(ratios)  # A zero gradient gives no information about the scale.
        averaged = moving_average(factors, ratios, settings.retention)
        factors = jnp.where(is_updated, averaged, factors)
    return with_factors(state, current, factors)
