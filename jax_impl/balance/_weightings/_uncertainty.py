"""Uncertainty weighting."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import adam_direction, scaled
from twinspec.balance import BalancerState, Observation, Uncertainty


def weigh(settings: Uncertainty, state: BalancerState, now: Observation) -> BalancerState:
    """`carried` is 1 / variance."""
    grads = (1 - state.carried * now.losses) / 2
    directions, moments = adam_direction(state.extra, grads, now.active)
    precisions = state.carried * jnp.exp(settings.lr * directions)
    return scaled(state, now, state.carried / 2)._replace(carried=precisions, extra=moments)
