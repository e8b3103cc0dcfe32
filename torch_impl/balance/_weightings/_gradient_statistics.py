"""Each gradient's norm is brought to the main one's, within limits."""

import math

from torch_impl.balance._weightings._common import (
    active_terms,
)
from twinspec.balance import BalancerState, GradientStatistics, Observation


def weigh(settings: GradientStatistics, state: BalancerState, now: Observation) -> BalancerState:
    weights, main_norm = list(now.base), now.norms[now.main]
    for term in set(active_terms(now)) - {now.main}:
        ratio = 1.0
        if now.active[now.main] and now.norms[term] != main_norm:
            ratio = main_norm / now.norms[term] if now.norms[term] else math.inf
        weights[term] *= min(max(ratio, settings.low), settings.high)
    return state._replace(weights=weights)
