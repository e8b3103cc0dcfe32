"""Dynamic weight averaging."""

import jax.numpy as jnp

from jax_impl.balance._weightings._common import shares
from twinspec.balance import BalancerState, DynamicWeightAverage, Observation


def weigh(settings: DynamicWeightAverage, state: BalancerState, now: Observation) -> BalancerState:
    """`carried` is `r`. `extra` is this period's sum and count, and the last one's mean."""
    weights = now.base * shares(state.carried, now.active, settings.temperature)
    sums, counts, means = state.extra
    sums, counts = (
        sums + jnp.where(now.active, now.losses, 0),
        counts + now.active.astype(counts.dtype),
    )
    latest = sums / jnp.maximum(counts, 1)
    ratios = jnp.nan_to_num(jnp.where((counts > 0) & (means != 0), latest / abs(means), 1))
    ends = (state.calls + 1) % settings.every == 0
    extra = jnp.where(ends, 0, sums), jnp.where(ends, 0, counts), jnp.where(ends, latest, means)
    return state._replace(
        weights=weights, carried=jnp.where(ends, ratios, state.carried), extra=extra
    )
