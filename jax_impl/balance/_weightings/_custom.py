"""A user's own function."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import with_factors
from twinspec.balance import (
    BalancerState,
    CustomWeighting,
    Observation,
    WeightingInputs,
    check_factors,
)


def update_weights(
    settings: CustomWeighting, state: BalancerState, current: Observation
) -> BalancerState:
    losses = jnp.where(current.active, current.losses, 1)
    first, previous = (jnp.where(x != 0, x, losses) for x in (state.first, state.previous))
    grad_norms = jnp.where(current.active, current.norms, 1) if settings.needs_grad_norms else None
    inputs = WeightingInputs(
        current.step, current.active, losses, first, previous, state.carried, grad_norms
    )
    result = jnp.asarray(settings.function(inputs), losses.dtype)
    check_factors(result.shape, len(losses))
    result = jnp.where(result >= 0, result, jnp.nan)
    return with_factors(state, current, jnp.where(current.active, result, state.carried))
