"""Learning rate annealing, for physics-informed networks."""

import math

from torch_impl.balance._weightings._common import (
    active_terms,
    blend,
    scaled,
)
from twinspec.balance import Annealing, BalancerState, Observation


def weigh(settings: Annealing, state: BalancerState, now: Observation) -> BalancerState:
    factors = list(state.carried)
    for term in set(active_terms(now)) - {now.main} if settings.reads_gradients(now.step) else ():
        ratio, mean = 1.0, factors[term] * now.means[term]
        if now.active[now.main]:
            ratio = now.peaks[now.main] / mean if mean else math.inf
        if math.isfinite(ratio):  # a zero gradient says nothing of its scale
            factors[term] = blend(factors[term], ratio, settings.retention)
    return scaled(state, now, factors)
