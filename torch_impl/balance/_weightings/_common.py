"""What several weightings do. For so few numbers, plain floats are several times as fast as arrays."""

import math
from collections.abc import Sequence

from twinspec.balance import ADAM_BETAS, BalancerState, Observation

Vector = list[float]  # a number for each term
ByTerm = dict[int, float]  # for the active terms alone


def active_terms(now: Observation) -> list[int]:
    return [term for term, is_active in enumerate(now.active) if is_active]


def scaled(state: BalancerState, now: Observation, factors: Vector) -> BalancerState:
    """With the weights `b * factors`, and carrying those factors."""
    weights = [b * factor for b, factor in zip(now.base, factors, strict=True)]
    return state._replace(weights=weights, carried=factors)


def relative(now: Observation, reference: Vector) -> ByTerm:
    """`L / |reference|`, and 1 where there is no reference yet."""
    return {
        term: now.losses[term] / abs(reference[term]) if reference[term] else 1.0
        for term in active_terms(now)
    }


def shares(ratios: ByTerm, temperature: float) -> ByTerm:
    """`m * softmax(ratios / temperature)` over the `m` active terms."""
    top = max(ratios.values(), default=0)  # which may be infinite
    powers = {
        term: math.exp((x - top) / temperature) if x < top else 1.0 for term, x in ratios.items()
    }
    total = sum(powers.values())
    return {term: len(powers) * power / total for term, power in powers.items()}


def blend(old: float, new: float, retention: float) -> float:
    return retention * old + (1 - retention) * new


def adam_direction(moments: Sequence[Vector], grads: ByTerm) -> tuple[ByTerm, tuple[Vector, ...]]:
    """Adam without an epsilon. `moments` are each term's count of steps, mean and root mean square."""
    (first, second), directions = ADAM_BETAS, {}
    counts, means, roots = map(list, moments)
    for term, grad in grads.items():
        counts[term] += 1
        means[term] = blend(means[term], grad, first)
        roots[term] = math.hypot(second**0.5 * roots[term], (1 - second) ** 0.5 * grad)
        correction = (1 - second ** counts[term]) ** 0.5 / (1 - first ** counts[term])
        directions[term] = correction * means[term] / roots[term] if roots[term] else 0.0
    return directions, (counts, means, roots)
