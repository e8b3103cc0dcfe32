"""ReLoBRaLo's softmax, in a plain running mean."""

from torch_impl.balance._draws import coin
from torch_impl.balance._weightings._common import blend, relative, shares
from twinspec.balance import BalancerState, Observation, ReLoBRaLoStyle


def weigh(settings: ReLoBRaLoStyle, state: BalancerState, now: Observation) -> BalancerState:
    weights = list(now.base)
    if state.calls:
        reference = state.first if coin(now.seed, now.step, settings.lookback) else state.previous
        for term, share in shares(relative(now, reference), settings.temperature).items():
            weights[term] = blend(state.carried[term], now.base[term] * share, settings.retention)
    return state._replace(weights=weights, carried=weights)
