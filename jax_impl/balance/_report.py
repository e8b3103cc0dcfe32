"""Builds a step's report."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._geometry import Geometry
from twinspec.balance import BalancerBase, BalanceReport, BalancerState, Observation

jax.tree_util.register_dataclass(
    BalanceReport,
    data_fields=["step", "table", "norms", "cosine_matrix", "projection_table", "aux", "sound"],
    meta_fields=["terms"],
)


def build_report(
    settings: BalancerBase,
    current: Observation,
    raw: Float[Array, "terms"],
    activations: Float[Array, "terms"],
    state: BalancerState,
    geometry: Geometry | None,
) -> BalanceReport:
    """`state` holds the step's weights."""
    ema = jnp.where(state.seen, state.ema, jnp.nan)
    table = jnp.stack([raw, current.losses, ema.astype(raw.dtype), activations, state.weights])
    if geometry is None:
        return BalanceReport(settings.terms, current.step, table)
    projections = None
    if settings.combiner == "protect_main":
        before = geometry.cosines[current.main]
        projections = jnp.stack([before, jnp.maximum(before, 0)], axis=1)
    return BalanceReport(settings.terms, current.step, table, *geometry, projections)
