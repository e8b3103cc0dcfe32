"""Computes each term's weight, and records its loss. The formulas are in `twinspec.balance`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_impl.balance._weightings import (
    _annealing,
    _custom,
    _dwa,
    _fixed,
    _gradient_norms,
    _gradient_statistics,
    _gradnorm,
    _relobralo,
    _relobralo_style,
    _uncertainty,
)
from twinspec.balance import (
    EMA_DECAY,
    Annealing,
    BalancerState,
    CustomWeighting,
    DynamicWeightAverage,
    Fixed,
    GradientNorms,
    GradientStatistics,
    GradNorm,
    Observation,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Uncertainty,
    Weighting,
)

_WEIGHTINGS: dict[str, Callable[[Any, BalancerState, Observation], BalancerState]] = {
    Fixed.name: _fixed.update_weights,
    GradientStatistics.name: _gradient_statistics.update_weights,
    ReLoBRaLoStyle.name: _relobralo_style.update_weights,
    ReLoBRaLo.name: _relobralo.update_weights,
    Annealing.name: _annealing.update_weights,
    GradientNorms.name: _gradient_norms.update_weights,
    GradNorm.name: _gradnorm.update_weights,
    Uncertainty.name: _uncertainty.update_weights,
    DynamicWeightAverage.name: _dwa.update_weights,
    CustomWeighting.name: _custom.update_weights,
}


def update_weights(
    weighting: Weighting, state: BalancerState, current: Observation
) -> BalancerState:
    """Returns the state with this step's `weights`, and the weighting's next `carried` and `extra`."""
    result = _WEIGHTINGS[weighting.name](weighting, state, current)
    weights, carried, extra = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x).astype(current.base.dtype),
        (jnp.where(current.active, result.weights, 0), result.carried, result.extra),
    )
    return state._replace(weights=weights, carried=carried, extra=extra)


def record_step(old: BalancerState, new: BalancerState, current: Observation) -> BalancerState:
    """Adds the step's losses to `new`. An absent term keeps its last weight, for `update=False`."""
    losses, finite = current.losses, jnp.isfinite(current.losses)
    usable = finite & (losses != 0)
    step_size = jnp.where(old.seen, 1 - EMA_DECAY, 1)
    last_weights = jnp.where(old.weights > 0, old.weights, current.base)
    return new._replace(
        calls=old.calls + 1,
        first=jnp.where(usable & (old.first == 0), losses, old.first),
        previous=jnp.where(usable, losses, old.previous),
        ema=jnp.where(finite, old.ema + step_size * (losses - old.ema), old.ema),
        seen=old.seen | finite,
        weights=jnp.where(current.absent, last_weights, new.weights),
    )
