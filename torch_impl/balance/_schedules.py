"""Each term's base weight at a step, and whether it is active."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinspec.balance import BalancerState, LossTerm, Ramp, check_activations, missing_weights_error


class Scheduled(NamedTuple):
    activations: list[float]
    base: list[float]
    active: list[bool]


def schedule(terms: Sequence[LossTerm], step: int, frozen: BalancerState | None) -> Scheduled:
    """Evaluates the schedules. If `frozen` has had an update, its weights replace the base weights."""
    activations = [_activation(term.schedule, step) for term in terms]
    check_activations(terms, activations)
    base = [term.weight * x for term, x in zip(terms, activations, strict=True)]
    if frozen and frozen.calls:
        if frozen.weights is None or any(map(math.isnan, frozen.weights)):
            raise missing_weights_error()
        base = frozen.weights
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
