"""Relative loss balancing with random lookback."""

import jax.numpy as jnp

from jax_impl.balance._draws import coin
from jax_impl.balance._weightings._common import blend, relative, scaled, shares
from twinspec.balance import BalancerState, Observation, ReLoBRaLo


def weigh(settings: ReLoBRaLo, state: BalancerState, now: Observation) -> BalancerState:
    since_first, recent = (
        shares(relative(now, reference), now.active, settings.temperature)
        for reference in (state.first, state.previous)
    )
    history = jnp.where(coin(now.seed, now.step, settings.lookback), state.carried, since_first)
    blended = blend(history, recent, settings.retention)
    if settings.fast_start:
        blended = jnp.where(state.calls == 1, recent, blended)
    return scaled(state, now, jnp.where((state.calls > 0) & now.active, blended, state.carried))
