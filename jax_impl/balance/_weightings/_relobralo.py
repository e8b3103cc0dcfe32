"""Relative loss balancing with random lookback."""

import jax.numpy as jnp

from jax_impl.balance._random import bernoulli
from jax_impl.balance._weightings._common import (
    loss_ratios,
    moving_average,
    scaled_softmax,
    with_factors,
)
from twinspec.balance import BalancerState, Observation, ReLoBRaLo


def update_weights(
    settings: ReLoBRaLo, state: BalancerState, current: Observation
) -> BalancerState:
    since_first, recent = (
        scaled_softmax(loss_ratios(current, reference), current.active, settings.temperature)
        for reference in (state.first, state.previous)
    )
    keeps_history = bernoulli(current.seed, current.step, settings.lookback)
    history = jnp.where(keeps_history, state.carried, since_first)
    averaged = moving_average(history, recent, settings.retention)
    if settings.fast_start:
        averaged = jnp.where(state.calls == 1, recent, averaged)
    factors = jnp.where((state.calls > 0) & current.active, averaged, state.carried)
    return with_factors(state, current, factors)
