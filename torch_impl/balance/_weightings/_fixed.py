"""The base weights, unchanged."""

from twinspec.balance import BalancerState, Fixed, Observation


def weigh(settings: Fixed, state: BalancerState, now: Observation) -> BalancerState:
    return state._replace(weights=now.base)
