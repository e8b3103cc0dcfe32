"""Relative loss balancing with random lookback."""

from torch_impl.balance._draws import coin
from torch_impl.balance._weightings._common import blend, relative, scaled, shares
from twinspec.balance import BalancerState, Observation, ReLoBRaLo


def weigh(settings: ReLoBRaLo, state: BalancerState, now: Observation) -> BalancerState:
    factors = list(state.carried)
    if state.calls:
        retention = 0 if settings.fast_start and state.calls == 1 else settings.retention
        history = state.carried
        if not coin(now.seed, now.step, settings.lookback):
            history = shares(relative(now, state.first), settings.temperature)
        for term, recent in shares(relative(now, state.previous), settings.temperature).items():
            factors[term] = blend(history[term], recent, retention)
    return scaled(state, now, factors)
