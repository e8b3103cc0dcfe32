"""A step's numbers as a report."""

import math

from torch_impl.balance._geometry import Matrix, cosines, norms
from twinspec.balance import BalanceReport, BalancerState, Observation, Recipe


def by_term(of_active: list[float], active: list[bool]) -> list[float]:
    """0 for the inactive terms."""
    values = iter(of_active)
    return [next(values) if is_active else 0.0 for is_active in active]


def report_of(
    recipe: Recipe,
    now: Observation,
    raw: list[float],
    activations: list[float],
    state: BalancerState,
    gram: Matrix | None,
) -> BalanceReport:
    """`state` holds the step's weights, and `gram` is of the active terms."""
    ema = [mean if seen else math.nan for mean, seen in zip(state.ema, state.seen, strict=True)]
    table = [raw, now.losses, ema, activations, list(state.weights)]
    if gram is None:
        return BalanceReport(recipe.terms, now.step, table)
    if not all(now.active):
        rows = (by_term(row, now.active) for row in gram)
        gram = [next(rows) if is_active else [0.0] * len(raw) for is_active in now.active]
    angles, projections = cosines(gram), None
    if recipe.combiner == "protect_main":
        projections = [(before, max(before, 0.0)) for before in angles[now.main]]
    return BalanceReport(recipe.terms, now.step, table, norms(gram), angles, projections)
