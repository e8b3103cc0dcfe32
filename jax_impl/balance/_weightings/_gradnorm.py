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
    # A term that is left alone has nothing to be compared with.
    learns = current.active & ~(current.absent.any() & (current.active.sum() == 1))
    directions, moments = adam_direction(state.extra, grads, learns)
    stepped = jnp.maximum(state.carried - settings.lr * directions, MIN_GRADNORM_FACTOR)
    kept_mean = jnp.where(current.absent.any(), state.carried.mean(where=learns), 1)
    factors = jnp.where(learns, kept_mean * stepped / stepped.mean(where=learns), state.carried)
    return with_factors(state, current, state.carried)._replace(carried=factors, extra=moments)
