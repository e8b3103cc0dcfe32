"""A moving average of ReLoBRaLo's softmax."""

import jax.numpy as jnp

from jax_impl.balance._random import bernoulli
from jax_impl.balance._weightings._common import loss_ratios, moving_average, scaled_softmax
from twinspec.balance import BalancerState, Observation, ReLoBRaLoStyle


def update_weights(
    settings: ReLoBRaLoStyle, state: BalancerState, current: Observation
) -> BalancerState:
    uses_first = bernoulli(current.seed, current.step, settings.lookback)
    ratios = loss_ratios(current, jnp.where(uses_first, state.first, state.previous))
    target = current.base * scaled_softmax(ratios, current.active, settings.temperature)
    averaged = moving_average(state.carried, target, settings.retention)
    weights = jnp.where((state.calls > 0) & current.active, averaged, current.base)
    weights = jnp.where((state.calls > 0) & current.absent, state.carried, weights)
    return state._replace(weights=weights, carried=weights)
