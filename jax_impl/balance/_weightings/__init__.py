"""Each term's weight, and what the balancer remembers. The formulas are with the settings."""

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
from jax_impl.balance._weightings._common import Vector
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
    Fixed.name: _fixed.weigh,
    GradientStatistics.name: _gradient_statistics.weigh,
    ReLoBRaLoStyle.name: _relobralo_style.weigh,
    ReLoBRaLo.name: _relobralo.weigh,
    Annealing.name: _annealing.weigh,
    GradientNorms.name: _gradient_norms.weigh,
    GradNorm.name: _gradnorm.weigh,
    Uncertainty.name: _uncertainty.weigh,
    DynamicWeightAverage.name: _dwa.weigh,
    CustomWeighting.name: _custom.weigh,
}


def weigh(weighting: Weighting, state: BalancerState, now: Observation) -> BalancerState:
    """The state with this step's `weights`, and the weighting's next `carried` and `extra`."""
    found = _WEIGHTINGS[weighting.name](weighting, state, now)
    weights, carried, extra = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x).astype(now.base.dtype),
        (jnp.where(now.active, found.weights, 0), found.carried, found.extra),
    )
    return state._replace(weights=weights, carried=carried, extra=extra)


def remember(state: BalancerState, losses: Vector) -> BalancerState:
    finite = jnp.isfinite(losses)
    usable = finite & (losses != 0)
    pull = jnp.where(state.seen, 1 - EMA_DECAY, 1)
    return state._replace(
        calls=state.calls + 1,
        first=jnp.where(usable & (state.first == 0), losses, state.first),
        previous=jnp.where(usable, losses, state.previous),
        ema=jnp.where(finite, state.ema + pull * (losses - state.ema), state.ema),
        seen=state.seen | finite,
    )
