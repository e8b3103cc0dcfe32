"""Each gradient's norm is brought to the main one's, within limits."""

import jax.numpy as jnp

from twinspec.balance import BalancerState, GradientStatistics, Observation


def weigh(settings: GradientStatistics, state: BalancerState, now: Observation) -> BalancerState:
    main_norm = now.norms[now.main]
    undefined = ~now.active[now.main] | ((main_norm == 0) & (now.norms == 0))
    ratios = jnp.clip(jnp.where(undefined, 1, main_norm / now.norms), settings.low, settings.high)
    return state._replace(weights=now.base * ratios.at[now.main].set(1))
