"""Each term's base weight at a step, and whether it is active."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinspec.balance import BalancerState, LossTerm, Ramp, check_activations, unknown_weights


class Scheduled(NamedTuple):
    activations: list[float]
    base: list[float]
    active: list[bool]


def schedule(terms: Sequence[LossTerm], step: int, held: BalancerState | None) -> Scheduled:
    """If `held` has seen an update, its last weights stand in for the base weights."""
    activations = [_activation(term.schedule, step) for term in terms]
    check_activations(terms, activations)
    base = [term.weight * x for term, x in zip(terms, activations, strict=True)]
    if held and held.calls:
        if held.weights is None or any(map(math.isnan, held.weights)):
            raise unknown_weights()
        base = held.weights
    pairs = zip(terms, base, strict=True)
    active = [term.weight > 0 and (term.schedule is None or b > 0) for term, b in pairs]
    return Scheduled(activations, base, active)


def _activation(ramp: Any, step: int) -> float:
    if ramp is None:
        return 1.0
    if not isinstance(ramp, Ramp):
        return float(ramp(step))
    if step < ramp.start or (ramp.end is not None and step >= ramp.end):
        return 0.0
    if ramp.full is None or step >= ramp.full:
        return 1.0
    return (step - ramp.start) / (ramp.full - ramp.start)
