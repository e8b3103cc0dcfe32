"""Dynamic weight averaging."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import scaled_softmax
from twinspec.balance import BalancerState, DynamicWeightAverage, Observation


def update_weights(
    settings: DynamicWeightAverage, state: BalancerState, current: Observation
) -> BalancerState:
    """`carried` is `r`. `extra` holds this period's sum and count, and the last period's mean."""
    weights = current.base * scaled_softmax(state.carried, current.active, settings.temperature)
    sums, counts, means = state.extra
    sums = sums + jnp.where(current.active, current.losses, 0)
    counts = counts + current.active.astype(counts.dtype)
    latest = sums / jnp.maximum(counts, 1)
    ratios = jnp.nan_to_num(jnp.where((counts > 0) & (means != 0), latest / abs(means), 1))
    ends = ((state.calls + 1) % settings.every == 0) & ~(current.absent & (counts == 0))
    extra = jnp.where(ends, 0, sums), jnp.where(ends, 0, counts), jnp.where(ends, latest, means)
    return state._replace(
        weights=weights, carried=jnp.where(ends, ratios, state.carried), extra=extra
    )
