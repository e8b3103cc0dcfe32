"""Balancing by gradient norms."""

import math

from torch_impl.balance._weightings._common import active_terms, moving_average, with_factors
from twinspec.balance import BalancerState, GradientNorms, Observation


def update_weights(
    settings: GradientNorms, state: BalancerState, current: Observation
) -> BalancerState:
    factors, norms = list(state.carried), current.norms
    if settings.reads_gradients(current.step):
        for term in active_terms(current):
            ratio = sum(norms) / norms[term] if norms[term] else math.inf
            if math.isfinite(ratio):  # A zero gradient gives no information about the scale.
                factors[term] = moving_average(factors[term], ratio, settings.retention)
    return with_factors(state, current, factors)
