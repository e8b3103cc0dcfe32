"""Balancing by gradient norms."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import blend, scaled
from twinspec.balance import BalancerState, GradientNorms, Observation


def weigh(settings: GradientNorms, state: BalancerState, now: Observation) -> BalancerState:
    factors = state.carried
    if now.norms is not None:
        ratios = now.norms.sum() / now.norms
        moves = settings.reads_gradients(now.step) & now.active
        moves &= jnp.isfinite(ratios)  # a zero gradient says nothing of its scale
        factors = jnp.where(moves, blend(factors, ratios, settings.retention), factors)
    return scaled(state, now, factors)
