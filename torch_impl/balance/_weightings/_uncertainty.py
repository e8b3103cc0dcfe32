"""Uncertainty weighting."""

import math

from torch_impl.balance._weightings._common import active_terms, adam_direction, with_factors
from twinspec.balance import BalancerState, Observation, Uncertainty


def update_weights(
    settings: Uncertainty, state: BalancerState, current: Observation
) -> BalancerState:
    """`carried` is 1 / variance."""
    grads = {
        term: (1 - state.carried[term] * current.losses[term]) / 2 for term in active_terms(current)
    }
    directions, moments = adam_direction(state.extra, grads)
    precisions = [
        precision * math.exp(settings.lr * directions.get(term, 0))
        for term, precision in enumerate(state.carried)
    ]
    halves = [precision / 2 for precision in state.carried]
    return with_factors(state, current, halves)._replace(carried=precisions, extra=moments)
