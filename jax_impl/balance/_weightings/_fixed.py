"""The base weights, unchanged."""

from twinspec.balance import BalancerState, Fixed, Observation


def update_weights(settings: Fixed, state: BalancerState, current: Observation) -> BalancerState:
    return state._replace(weights=current.base)
