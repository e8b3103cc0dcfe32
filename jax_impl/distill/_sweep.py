"""The loop over chunks of positions, with every matrix product of the forward and backward pass.

The logits are a sum of products `features @ matrix.T`: the head, the Markov term and the bias.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill._chunk import Plan, score_chunk
from jax_impl.distill._coefficients import Coefficients
from jax_impl.distill._float16 import row_scales
from jax_impl.distill._targets import Targets
from twinspec.distill import even_chunk_size

# Bytes in one chunk of logits. XLA keeps about two such buffers.
_CPU_BUDGET = 50 << 20
_ACCELERATOR_BUDGET = 512 << 20

LeafT = TypeVar("LeafT")


class Product(NamedTuple, Generic[LeafT]):
    """The factors `[N, R]` and `[V, R]` of one term of the logits, or something about each."""

    features: LeafT
    matrix: LeafT


def sweep(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    coefficients: Coefficients,
    wanted: tuple[Product[bool], ...],
    plan: Plan,
) -> tuple[Float[Array, "N"], tuple[Product[Array | None], ...]]:
    """Return the scores, and the gradient of `sum(weight * scores)` in each wanted factor."""
    positions, dtype, settings = len(weight), weight.dtype, plan.settings
    limit = settings.chunk_limit(
        row_bytes=len(products[0].matrix) * dtype.itemsize,
        budget_bytes=_CPU_BUDGET if jax.default_backend() == "cpu" else _ACCELERATOR_BUDGET,
    )
    chunk_size = even_chunk_size(positions, limit)
    # Scored rows come first, so the loop can stop early. The rest index past the end.
    (scored_rows,) = jnp.nonzero(targets.scored, size=positions + chunk_size, fill_value=positions)

    def contract(subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(subscripts, left, right, preferred_element_type=dtype)

    def add_chunk(index: Array, carry: Any) -> Any:
        scores, grads = carry
        rows = jax.lax.dynamic_slice_in_dim(scored_rows, index * chunk_size, chunk_size)
        live = rows < positions
        # Spare rows of the last chunk repeat its first, so that they meet no masked NaN.
        source = jnp.where(live, rows, rows[0])
        chunk = [Product(features[source], matrix) for features, matrix in products]
        head_term, *other_terms = (contract("cr,vr->cv", *product) for product in chunk)
        score, d_logits = score_chunk(
            settings.logit_scale * sum(other_terms, start=head_term),
            jax.tree.map(lambda field: field[source], targets),
            # The gradient is linear in the weight, so the scale's own factor rides on it.
            jnp.where(live, settings.logit_scale * weight[source], 0),
            coefficients,
            plan,
        )
        is_half = any(matrix.dtype == jnp.float16 for _, matrix in products)
        scales = row_scales(d_logits) if is_half else None
        d_logits = d_logits if scales is None else d_logits / scales
        updated = []
        for (features, matrix), (d_features, d_matrix) in zip(chunk, grads, strict=True):
            narrowed = d_logits.astype(matrix.dtype)
            if d_features is not None:
                part = contract("cv,vr->cr", narrowed, matrix)
                part = part if scales is None else part * scales
                d_features = d_features.at[rows].set(part, mode="drop")
            if d_matrix is not None and scales is None:
                d_matrix += contract("cv,cr->vr", narrowed, features)
            elif d_matrix is not None and scales is not None:
                shares = (features.astype(dtype) * (scales / scales.max())).astype(features.dtype)
                d_matrix += scales.max() * contract("cv,cr->vr", narrowed, shares)
            updated.append(Product(d_features, d_matrix))
        if axes := plan.vocabulary_axes:  # the devices' scores add up, as their gradients do
            score = jnp.where(jax.lax.axis_index(axes) == 0, score, 0)
        return scores.at[rows].set(score, mode="drop"), tuple(updated)

    zeros = jax.tree.map(
        lambda factor, want: jnp.zeros_like(weight, shape=factor.shape) if want else None,
        products,
        wanted,
    )
    empty = jnp.zeros_like(weight), zeros
    if positions == 0:
        return empty
    chunks = -(-targets.scored.sum() // chunk_size)
    scores, grads = jax.lax.fori_loop(0, chunks, add_chunk, empty)
    return scores, grads
