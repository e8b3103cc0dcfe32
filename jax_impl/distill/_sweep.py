"""The loop over chunks of positions, with every matrix product of the forward and backward pass.

The logits are a sum of products `features @ matrix.T`: the head, the Markov term and the bias. Each is
multiplied in its matrix's dtype.
"""

from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jax_impl.distill._chunk import Plan, score_chunk
from jax_impl.distill._coefficients import Coefficients
from jax_impl.distill._float16 import row_scales
from jax_impl.distill._targets import Targets
from twinspec.distill import even_chunk_size

# Bytes in one chunk of logits. XLA keeps about two such buffers. On a CPU, 64 MiB is about 5%
# faster, but takes the peak memory above a quarter of the dense loss's.
_CPU_BUDGET = 50 << 20
_ACCELERATOR_BUDGET = 512 << 20

LeafT = TypeVar("LeafT")


class Product(NamedTuple, Generic[LeafT]):
    """The factors `[N, R]` and `[V, R]` of one term of the logits, or a value for each of them."""

    features: LeafT
    matrix: LeafT


def sweep(
    products: tuple[Product[Array], ...],
    weight: Float[Array, "N"],
    targets: Targets,
    needs_grad: tuple[Product[bool], ...],
    plan: Plan,
    coefficients: Coefficients,
) -> tuple[Float[Array, "N 3"], tuple[Product[Array | None], ...]]:
    """Returns the scores' parts, and the gradient of `sum(weight * scores)` where one is needed."""
    settings, positions = plan.settings, len(weight)
    chunk_size = even_chunk_size(positions, chunk_limit(products, weight, plan))
    # Scored rows come first, so the loop can stop early. The rest index past the end.
    (scored_rows,) = jnp.nonzero(targets.scored, size=positions + chunk_size, fill_value=positions)
    has_float16 = any(matrix.dtype == jnp.float16 for _, matrix in products)

    def add_chunk(index: Array, carry: Any) -> Any:
        scores, grads = carry
        rows = jax.lax.dynamic_slice_in_dim(scored_rows, index * chunk_size, chunk_size)
        is_real = rows < positions
        # The last chunk is padded with copies of its first row, since a masked row may hold NaN.
        source = jnp.where(is_real, rows, rows[0])
        chunk = [Product(x[source].astype(matrix.dtype), matrix) for x, matrix in products]
        score, d_logits = score_chunk(
            _logits(chunk, settings.logit_scale, weight.dtype),
            jax.tree.map(lambda field: field[source], targets),
            # The gradient is linear in the weight, so the chain rule's `logit_scale` goes here.
            jnp.where(is_real, settings.logit_scale * weight[source], 0),
            plan,
            coefficients,
        )
        scales = None
        if has_float16:
            scales = row_scales(d_logits)
            d_logits /= scales
        grads = tuple(
            _add_gradients(grad, product, d_logits, rows, scales)
            for product, grad in zip(chunk, grads, strict=True)
        )
        if plan.shard:  # The caller sums the scores over the shards, so only one may report them.
            score = jnp.where(jax.lax.axis_index(plan.shard) == 0, score, 0)
        return scores.at[rows].set(score, mode="drop"), grads

    grads = _zero_gradients(products, needs_grad, weight)
    scores = jnp.zeros_like(weight, shape=(positions, 3))
    if positions == 0:
        return scores, grads
    chunks = -(-targets.scored.sum() // chunk_size)
    scores, grads = jax.lax.fori_loop(0, chunks, add_chunk, (scores, grads))
    return scores, grads


def chunk_limit(products: tuple[Product[Array], ...], weight: Float[Array, "N"], plan: Plan) -> int:
    """Returns the most positions that a chunk may hold."""
    return plan.settings.chunk_limit(
        row_bytes=len(products[0].matrix) * weight.dtype.itemsize,
        budget_bytes=_CPU_BUDGET if jax.default_backend() == "cpu" else _ACCELERATOR_BUDGET,
    )


def _zero_gradients(
    products: tuple[Product[Array], ...],
    needs_grad: tuple[Product[bool], ...],
    weight: Float[Array, "N"],
) -> tuple[Product[Array | None], ...]:
    grads: tuple[Product[Array | None], ...] = jax.tree.map(
        lambda factor, needed: jnp.zeros_like(weight, shape=factor.shape) if needed else None,
        products,
        needs_grad,
    )
    return grads


def _logits(
    chunk: list[Product[Array]], logit_scale: float, dtype: DTypeLike
) -> Float[Array, "C V"]:
    head_term, *other_terms = (
        jnp.einsum("cr,vr->cv", *product, preferred_element_type=dtype) for product in chunk
    )
    return logit_scale * sum(other_terms, start=head_term)


def _add_gradients(
    grad: Product[Array | None],
    product: Product[Array],
    d_logits: Float[Array, "C V"],
    rows: Int[Array, "C"],
    scales: Float[Array, "C 1"] | None,
) -> Product[Array | None]:
    """Adds a chunk's part to one product's gradients. `d_logits` has been divided by `scales`."""
    (features, matrix), (d_features, d_matrix), dtype = product, grad, d_logits.dtype
    einsum = partial(jnp.einsum, preferred_element_type=dtype)
    d_logits = d_logits.astype(matrix.dtype)
    if d_features is not None:
        d_rows = einsum("cv,vr->cr", d_logits, matrix)
        d_features = d_features.at[rows].set(
            d_rows if scales is None else d_rows * scales, mode="drop"
        )
    if d_matrix is not None:
        if scales is None:
            d_matrix += einsum("cv,cr->vr", d_logits, features)
        else:
            features = (features.astype(dtype) * (scales / scales.max())).astype(features.dtype)
            d_matrix += scales.max() * einsum("cv,cr->vr", d_logits, features)
    return Product(d_features, d_matrix)
