"""Scales each gradient's norm to the main gradient's, within limits."""

import math

from torch_impl.balance._weightings._common import active_terms
from twinspec.balance import BalancerState, GradientStatistics, Observation


def update_weights(
    settings: GradientStatistics, state: BalancerState, current: Observation
) -> BalancerState:
    weights, main_norm = list(current.base), current.norms[current.main]
    for term in set(active_terms(current)) - {current.main}:
        ratio = 1.0
        if current.active[current.main] and current.norms[term] != main_norm:
            ratio = main_norm / current.norms[term] if current.norms[term] else math.inf
        weights[term] *= min(max(ratio, settings.low), settings.high)
    return state._replace(weights=weights)
