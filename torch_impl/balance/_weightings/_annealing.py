"""Learning rate annealing, for physics-informed networks."""

import math

from torch_impl.balance._weightings._common import active_terms, moving_average, with_factors
from twinspec.balance import Annealing, BalancerState, Observation


def update_weights(
    settings: Annealing, state: BalancerState, current: Observation
) -> BalancerState:
    factors = list(state.carried)
    if settings.reads_gradients(current.step) and not current.absent[current.main]:
        for term in set(active_terms(current)) - {current.main}:
            ratio, mean = 1.0, factors[term] * current.means[term]
            if current.active[current.main]:
                ratio = current.max_abs[current.main] / mean if mean else math.inf
            if math.isfinite(ratio):  # A zero gradient gives no information about the scale.
                factors[term] = moving_average(factors[term], ratio, settings.retention)
    return with_factors(state, current, factors)
