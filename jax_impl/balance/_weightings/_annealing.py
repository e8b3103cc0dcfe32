"""Learning rate annealing, for physics-informed networks."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import blend, scaled
from twinspec.balance import Annealing, BalancerState, Observation


def weigh(settings: Annealing, state: BalancerState, now: Observation) -> BalancerState:
    factors = state.carried
    if now.peaks is not None:
        ratios = jnp.where(now.active[now.main], now.peaks[now.main] / (factors * now.means), 1)
        moves = settings.reads_gradients(now.step) & now.active.at[now.main].set(False)
        moves &= jnp.isfinite(ratios)  # a zero gradient says nothing of its scale
        factors = jnp.where(moves, blend(factors, ratios, settings.retention), factors)
    return scaled(state, now, factors)
