"""ReLoBRaLo's softmax, in a plain running mean."""

import jax.numpy as jnp

from jax_impl.balance._draws import coin
from jax_impl.balance._weightings._common import blend, relative, shares
from twinspec.balance import BalancerState, Observation, ReLoBRaLoStyle


def weigh(settings: ReLoBRaLoStyle, state: BalancerState, now: Observation) -> BalancerState:
    reference = jnp.where(coin(now.seed, now.step, settings.lookback), state.first, state.previous)
    target = now.base * shares(relative(now, reference), now.active, settings.temperature)
    blended = blend(state.carried, target, settings.retention)
    weights = jnp.where((state.calls > 0) & now.active, blended, now.base)
    return state._replace(weights=weights, carried=weights)
