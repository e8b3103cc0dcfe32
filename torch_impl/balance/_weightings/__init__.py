"""Each term's weight, and what the balancer remembers. The formulas are with the settings."""

import math
from collections.abc import Callable
from typing import Any

from torch_impl.balance._weightings import (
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
from torch_impl.balance._weightings._common import Vector, blend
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
    return _WEIGHTINGS[weighting.name](weighting, state, now)


def remember(state: BalancerState, losses: Vector) -> BalancerState:
    first, previous, ema, seen = map(list, (state.first, state.previous, state.ema, state.seen))
    for term, loss in enumerate(losses):
        if math.isfinite(loss):
            first[term] = first[term] or loss
            previous[term] = loss or previous[term]
            ema[term] = blend(ema[term], loss, EMA_DECAY) if seen[term] else loss
            seen[term] = True
    return state._replace(calls=state.calls + 1, first=first, previous=previous, ema=ema, seen=seen)
