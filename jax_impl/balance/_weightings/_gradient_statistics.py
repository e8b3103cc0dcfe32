"""Scales each gradient's norm to the main gradient's, within limits."""

import jax.numpy as jnp

from twinspec.balance import BalancerState, GradientStatistics, Observation


def update_weights(
    settings: GradientStatistics, state: BalancerState, current: Observation
) -> BalancerState:
    main_norm = current.norms[current.main]
    undefined = ~current.active[current.main] | ((main_norm == 0) & (current.norms == 0))
    ratios = jnp.where(undefined, 1, main_norm / current.norms)
    factors = jnp.clip(ratios, settings.low, settings.high).at[current.main].set(1)
    return state._replace(weights=current.base * factors)
