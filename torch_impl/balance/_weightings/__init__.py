"""Computes each term's weight, and records its loss. The formulas are in `twinspec.balance`."""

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
from torch_impl.balance._weightings._common import moving_average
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
    weights = [w if on else 0.0 for w, on in zip(result.weights, current.active, strict=True)]
    return result._replace(weights=weights)


def record_step(old: BalancerState, new: BalancerState, current: Observation) -> BalancerState:
    """Adds the step's losses to `new`. An absent term keeps its last weight, for `update=False`."""
    first, previous, ema, seen = map(list, (old.first, old.previous, old.ema, old.seen))
    weights = list(new.weights)
    for term, loss in enumerate(current.losses):
        if current.absent[term]:
            weights[term] = old.weights[term] if old.weights[term] > 0 else current.base[term]
        if math.isfinite(loss):
            first[term] = first[term] or loss
            previous[term] = loss or previous[term]
            ema[term] = moving_average(ema[term], loss, EMA_DECAY) if seen[term] else loss
            seen[term] = True
    return BalancerState(old.calls + 1, first, previous, ema, new.carried, seen, weights, new.extra)
