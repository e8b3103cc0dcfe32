"""A user's own function."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import scaled
from twinspec.balance import (
    BalancerState,
    CustomWeighting,
    Observation,
    WeightingInputs,
    check_factors,
)


def weigh(settings: CustomWeighting, state: BalancerState, now: Observation) -> BalancerState:
    losses = jnp.where(now.active, now.losses, 1)
    first, previous = (jnp.where(x != 0, x, losses) for x in (state.first, state.previous))
    grad_norms = jnp.where(now.active, now.norms, 1) if settings.needs_grad_norms else None
    inputs = WeightingInputs(
        now.step, now.active, losses, first, previous, state.carried, grad_norms
    )
    found = jnp.asarray(settings.function(inputs), losses.dtype)
    check_factors(found.shape, len(losses))
    found = jnp.where(found >= 0, found, jnp.nan)
    return scaled(state, now, jnp.where(now.active, found, state.carried))
