"""GradNorm."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import adam_direction, relative, scaled
from twinspec.balance import LEAST_GRADNORM_FACTOR, BalancerState, GradNorm, Observation


def weigh(settings: GradNorm, state: BalancerState, now: Observation) -> BalancerState:
    progress = jnp.where(now.active, abs(relative(now, state.first)), 0)
    progress = jnp.where(progress.max() > 0, progress / jnp.maximum(progress.max(), 1), 1)
    slowness = progress / progress.mean(where=now.active)
    lengths = state.carried * now.norms
    targets = lengths.mean(where=now.active) * slowness**settings.alpha
    grads = jnp.sign(lengths - targets) * now.norms
    directions, moments = adam_direction(state.extra, grads, now.active)
    stepped = jnp.maximum(state.carried - settings.lr * directions, LEAST_GRADNORM_FACTOR)
    factors = jnp.where(now.active, stepped / stepped.mean(where=now.active), state.carried)
    return scaled(state, now, state.carried)._replace(carried=factors, extra=moments)
