"""Helpers that several weightings share. On so few numbers, plain floats are faster than tensors."""

import math
from collections.abc import Sequence

from twinspec.balance import ADAM_BETAS, BalancerState, Observation

Vector = list[float]  # a number for each term
ByTerm = dict[int, float]  # for the active terms alone


def active_terms(current: Observation) -> list[int]:
    return [term for term, is_active in enumerate(current.active) if is_active]


def with_factors(state: BalancerState, current: Observation, factors: Vector) -> BalancerState:
    """Returns the state with the weights `b * factors`, and with those factors as `carried`."""
    weights = [b * factor for b, factor in zip(current.base, factors, strict=True)]
    return state._replace(weights=weights, carried=factors)


def loss_ratios(current: Observation, reference: Vector) -> ByTerm:
    """`L / |reference|`, and 1 where there is no reference yet."""
    return {
        term: current.losses[term] / abs(reference[term]) if reference[term] else 1.0
        for term in active_terms(current)
    }


def scaled_softmax(ratios: ByTerm, temperature: float) -> ByTerm:
    """`m * softmax(ratios / temperature)` over the `m` active terms."""
    largest = max(ratios.values(), default=0)  # which may be infinite
    exponentials = {
        term: math.exp((x - largest) / temperature) if x < largest else 1.0
        for term, x in ratios.items()
    }
    total = sum(exponentials.values())
    return {term: len(exponentials) * x / total for term, x in exponentials.items()}


def moving_average(old: float, new: float, retention: float) -> float:
    return retention * old + (1 - retention) * new


def adam_direction(moments: Sequence[Vector], grads: ByTerm) -> tuple[ByTerm, tuple[Vector, ...]]:
    """Adam without an epsilon. `moments` holds each term's step count, mean and root mean square."""
    (first, second), directions = ADAM_BETAS, {}
    counts, means, roots = map(list, moments)
    for term, grad in grads.items():
        counts[term] += 1
        means[term] = moving_average(means[term], grad, first)
        roots[term] = math.hypot(second**0.5 * roots[term], (1 - second) ** 0.5 * grad)
        correction = (1 - second ** counts[term]) ** 0.5 / (1 - first ** counts[term])
        directions[term] = correction * means[term] / roots[term] if roots[term] else 0.0
    return directions, (counts, means, roots)
