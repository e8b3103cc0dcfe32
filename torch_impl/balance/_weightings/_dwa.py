"""Dynamic weight averaging."""

from torch_impl.balance._weightings._common import active_terms, scaled_softmax
from twinspec.balance import BalancerState, DynamicWeightAverage, Observation


def update_weights(
    settings: DynamicWeightAverage, state: BalancerState, current: Observation
) -> BalancerState:
    """`carried` is `r`. `extra` holds this period's sum and count, and the last period's mean."""
    ratios, (sums, counts, means) = list(state.carried), map(list, state.extra)
    factors = scaled_softmax(
        {term: ratios[term] for term in active_terms(current)}, settings.temperature
    )
    weights = [b * factors.get(term, 0) for term, b in enumerate(current.base)]
    for term in active_terms(current):
        sums[term] += current.losses[term]
        counts[term] += 1
    if (state.calls + 1) % settings.every == 0:
        for term, count in enumerate(counts):
            if current.absent[term] and not count:
                continue
            mean = sums[term] / count if count else 0.0
            ratios[term] = mean / abs(means[term]) if count and means[term] else 1.0
            sums[term], counts[term], means[term] = 0.0, 0.0, mean
    return state._replace(weights=weights, carried=ratios, extra=(sums, counts, means))
