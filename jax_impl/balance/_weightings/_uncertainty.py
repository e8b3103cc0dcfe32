"""Uncertainty weighting."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import adam_direction, with_factors
from twinspec.balance import BalancerState, Observation, Uncertainty


def update_weights(
    settings: Uncertainty, state: BalancerState, current: Observation
) -> BalancerState:
    """`carried` is 1 / variance."""
    grads = (1 - state.carried * current.losses) / 2
    directions, moments = adam_direction(state.extra, grads, current.active)
    precisions = state.carried * jnp.exp(settings.lr * directions)
    halves = state.carried / 2
    return with_factors(state, current, halves)._replace(carried=precisions, extra=moments)
