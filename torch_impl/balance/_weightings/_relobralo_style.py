"""A moving average of ReLoBRaLo's softmax."""

from torch_impl.balance._random import bernoulli
from torch_impl.balance._weightings._common import loss_ratios, moving_average, scaled_softmax
from twinspec.balance import BalancerState, Observation, ReLoBRaLoStyle


def update_weights(
    settings: ReLoBRaLoStyle, state: BalancerState, current: Observation
) -> BalancerState:
    weights = list(current.base)
    if state.calls:
        kept = zip(state.carried, weights, current.absent, strict=True)
        weights = [old if is_absent else b for old, b, is_absent in kept]
        uses_first = bernoulli(current.seed, current.step, settings.lookback)
        ratios = loss_ratios(current, state.first if uses_first else state.previous)
        for term, factor in scaled_softmax(ratios, settings.temperature).items():
            target = current.base[term] * factor
            weights[term] = moving_average(state.carried[term], target, settings.retention)
    return state._replace(weights=weights, carried=weights)
