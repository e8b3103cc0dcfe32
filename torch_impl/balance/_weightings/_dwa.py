"""Dynamic weight averaging."""

from torch_impl.balance._weightings._common import active_terms, shares
from twinspec.balance import BalancerState, DynamicWeightAverage, Observation


def weigh(settings: DynamicWeightAverage, state: BalancerState, now: Observation) -> BalancerState:
    """`carried` is `r`. `extra` is this period's sum and count, and the last one's mean."""
    ratios, (sums, counts, means) = list(state.carried), map(list, state.extra)
    factors = shares({term: ratios[term] for term in active_terms(now)}, settings.temperature)
    weights = [b * factors.get(term, 0) for term, b in enumerate(now.base)]
    for term in active_terms(now):
        sums[term] += now.losses[term]
        counts[term] += 1
    if (state.calls + 1) % settings.every == 0:
        for term, count in enumerate(counts):
            mean = sums[term] / count if count else 0.0
            ratios[term] = mean / abs(means[term]) if count and means[term] else 1.0
            sums[term], counts[term], means[term] = 0.0, 0.0, mean
    return state._replace(weights=weights, carried=ratios, extra=(sums, counts, means))
