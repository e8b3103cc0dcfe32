"""GradNorm."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import adam_direction, loss_ratios, with_factors
from twinspec.balance import MIN_GRADNORM_FACTOR, BalancerState, GradNorm, Observation


def update_weights(settings: GradNorm, state: BalancerState, current: Observation) -> BalancerState:
    progress = jnp.where(current.active, abs(loss_ratios(current, state.first)), 0)
    progress = jnp.where(progress.max() > 0, progress / jnp.maximum(progress.max(), 1), 1)
    inverse_rate = progress / progress.mean(where=current.active)
    weighted_norms = state.carried * current.norms
    targets = weighted_norms.mean(where=current.active) * inverse_rate**settings.alpha
    grads = jnp.sign(weighted_norms - targets) * current.norms
    directions, moments = adam_direction(state.extra, grads, current.active)
    stepped = jnp.maximum(state.carried - settings.lr * directions, MIN_GRADNORM_FACTOR)
    factors = jnp.where(current.active, stepped / stepped.mean(where=current.active), state.carried)
    return with_factors(state, current, state.carried)._replace(carried=factors, extra=moments)
