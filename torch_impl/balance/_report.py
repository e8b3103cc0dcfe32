"""Builds a step's report."""

import math

from torch_impl.balance._geometry import Matrix, cosines, norms
from twinspec.balance import BalancerBase, BalanceReport, BalancerState, Observation


def by_term(of_active: list[float], active: list[bool]) -> list[float]:
    """Expands the active terms' values to all terms, with 0 for the inactive ones."""
    values = iter(of_active)
    return [next(values) if is_active else 0.0 for is_active in active]


def build_report(
    settings: BalancerBase,
    current: Observation,
    raw: list[float],
    activations: list[float],
    state: BalancerState,
    gram: Matrix | None,
) -> BalanceReport:
    """`state` holds the step's weights, and `gram` covers the active terms."""
    ema = [mean if seen else math.nan for mean, seen in zip(state.ema, state.seen, strict=True)]
    table = [raw, current.losses, ema, activations, list(state.weights)]
    if gram is None:
        return BalanceReport(settings.terms, current.step, table)
    if not all(current.active):
        rows = (by_term(row, current.active) for row in gram)
        gram = [next(rows) if is_active else [0.0] * len(raw) for is_active in current.active]
    cosine_matrix, projections = cosines(gram), None
    if settings.combiner == "protect_main":
        projections = [(before, max(before, 0.0)) for before in cosine_matrix[current.main]]
    return BalanceReport(
        settings.terms, current.step, table, norms(gram), cosine_matrix, projections
    )
