"""Balancing by gradient norms."""

import math

from torch_impl.balance._weightings._common import (
    active_terms,
    blend,
    scaled,
)
from twinspec.balance import BalancerState, GradientNorms, Observation


def weigh(settings: GradientNorms, state: BalancerState, now: Observation) -> BalancerState:
    factors = list(state.carried)
    for term in active_terms(now) if settings.reads_gradients(now.step) else ():
        ratio = sum(now.norms) / now.norms[term] if now.norms[term] else math.inf
        if math.isfinite(ratio):  # a zero gradient says nothing of its scale
            factors[term] = blend(factors[term], ratio, settings.retention)
    return scaled(state, now, factors)
