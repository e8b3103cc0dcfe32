"""Learning rate annealing, for physics-informed networks."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import moving_average, with_factors
from twinspec.balance import Annealing, BalancerState, Observation


def update_weights(
    settings: Annealing, state: BalancerState, current: Observation
) -> BalancerState:
    factors, main = state.carried, current.main
    if current.max_abs is not None:
        ratios = current.max_abs[main] / (factors * current.means)
        ratios = jnp.where(current.active[main], ratios, 1)
        is_updated = settings.reads_gradients(current.step) & current.active.at[main].set(False)
        is_updated &= ~current.absent[main]
        is_updated &= jnp.isfinite(ratios)  # A zero gradient gives no information about the scale.
        averaged = moving_average(factors, ratios, settings.retention)
        factors = jnp.where(is_updated, averaged, factors)
    return with_factors(state, current, factors)
