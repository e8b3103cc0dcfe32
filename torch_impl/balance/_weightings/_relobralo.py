"""Relative loss balancing with random lookback."""

from torch_impl.balance._random import bernoulli
from torch_impl.balance._weightings._common import (
    loss_ratios,
    moving_average,
    scaled_softmax,
    with_factors,
)
from twinspec.balance import BalancerState, Observation, ReLoBRaLo


def update_weights(
    settings: ReLoBRaLo, state: BalancerState, current: Observation
) -> BalancerState:
    factors = list(state.carried)
    if state.calls:
        retention = 0 if settings.fast_start and state.calls == 1 else settings.retention
        history = state.carried
        if not bernoulli(current.seed, current.step, settings.lookback):
            history = scaled_softmax(loss_ratios(current, state.first), settings.temperature)
        recent = scaled_softmax(loss_ratios(current, state.previous), settings.temperature)
        for term, factor in recent.items():
            factors[term] = moving_average(history[term], factor, retention)
    return with_factors(state, current, factors)
