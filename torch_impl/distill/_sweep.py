"""The loop over chunks of positions, with every matrix product of the forward and backward pass.

The logits are a sum of products `features @ matrix.T`: the head, the Markov term and the bias. Each is
multiplied in its matrix's dtype.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_impl.distill._backends import addmm_, compute_logits_, kernels_for
from torch_impl.distill._chunk import Plan, score_chunk_
from torch_impl.distill._float16 import ScaledSums, row_scales
from torch_impl.distill._targets import Targets
from twinspec.distill import even_chunk_size

# Bytes of logits alive at once. Products of fewer rows than this allows run measurably slower.
_CPU_BUDGET = 128 << 20
_ACCELERATOR_BUDGET = 1 << 30
# In elements. BLAS fills rows that start on a cache line much faster, and 50257 is odd.
_ROW_ALIGNMENT = 16

LeafT = TypeVar("LeafT")


class Product(NamedTuple, Generic[LeafT]):
    """The factors `[N, R]` and `[V, R]` of one term of the logits, or a value for each of them."""

    features: LeafT
    matrix: LeafT


def sweep(
    products: tuple[Product[Tensor], ...],
    weight: Float[Tensor, "N"],
    targets: Targets,
    needs_grad: tuple[Product[bool], ...],
    plan: Plan,
) -> tuple[Float[Tensor, "N 3"], tuple[Product[Tensor | None], ...]]:
    """Returns the scores' parts, and the gradient of `sum(weight * scores)` where one is needed."""
    settings, scored, vocabulary = plan.settings, targets.scored, len(products[0].matrix)
    kernels = kernels_for(plan, targets)
    if settings.temperature != 1 and not scored.is_meta:  # Labels of weight 0 need no softmax.
        plan = plan._replace(has_labels=bool((targets.label_weight * scored).any()))
    scored_rows = scored.long() if scored.is_meta else scored.nonzero()[:, 0]
    chunk_size = even_chunk_size(len(scored_rows), chunk_limit(products, weight, plan))
    # Stored by position. By vocabulary is faster at some sizes, but slower at others.
    buffer = weight.new_empty(chunk_size, vocabulary + -vocabulary % _ROW_ALIGNMENT)[:, :vocabulary]
    scores, grads = weight.new_zeros(len(weight), 3), _zero_gradients(products, needs_grad, weight)

    pairs = zip(products, needs_grad, strict=True)
    dtypes = {product.matrix.dtype for product, needed in pairs if any(needed)}
    has_float16 = torch.float16 in dtypes  # Its gradient must be scaled before it is cast.
    grad_dtype = next(iter(dtypes)) if len(dtypes) == 1 and not has_float16 else weight.dtype
    sums = ScaledSums(grad.matrix for grad in grads) if has_float16 else None

    for start in range(0, len(scored_rows), chunk_size):
        rows = scored_rows[start : start + chunk_size]
        logits = buffer[: len(rows)]
        chunk = [Product(features[rows].to(matrix.dtype), matrix) for features, matrix in products]
        scorer = compute_logits_(logits, chunk, plan, kernels)
        scores[rows], d_logits = score_chunk_(
            logits,
            Targets(*(field[rows] for field in targets)),
            weight[rows] if dtypes else None,
            plan,
            scorer,
            grad_dtype,
        )
        scales = relative_scales = None
        if sums is not None:
            scales = row_scales(d_logits)
            d_logits.div_(scales)
            relative_scales = sums.rescale_(scales)
        for product, grad in zip(chunk, grads, strict=True):
            _add_gradients_(
                grad, product, d_logits, rows, scales, relative_scales, settings.logit_scale
            )
    if sums is not None:
        sums.unscale_()
    return scores, grads


def chunk_limit(
    products: tuple[Product[Tensor], ...], weight: Float[Tensor, "N"], plan: Plan
) -> int:
    """Returns the most positions that a chunk may hold."""
    width = plan.shard.max_size if plan.shard else len(products[0].matrix)
    return plan.settings.chunk_limit(
        row_bytes=width * weight.element_size(),
        budget_bytes=_CPU_BUDGET if weight.device.type == "cpu" else _ACCELERATOR_BUDGET,
    )


def _zero_gradients(
    products: tuple[Product[Tensor], ...],
    needs_grad: tuple[Product[bool], ...],
    weight: Float[Tensor, "N"],
) -> tuple[Product[Tensor | None], ...]:
    pairs = zip(flatten(products), flatten(needs_grad), strict=True)
    return unflatten([weight.new_zeros(x.shape) if needed else None for x, needed in pairs])


def _add_gradients_(
    grad: Product[Tensor | None],
    product: Product[Tensor],
    d_logits: Float[Tensor, "C V"],
    rows: Int[Tensor, "C"],
    scales: Float[Tensor, "C 1"] | None,
    relative_scales: Float[Tensor, "C 1"] | None,
    logit_scale: float,
) -> None:
    """Adds a chunk's part to one product's gradients. `d_logits` has been divided by `scales`."""
    if grad.features is None and grad.matrix is None:
        return
    features, matrix = product
    d_logits = d_logits.to(matrix.dtype)
    if grad.features is not None:
        d_features = grad.features.new_empty(features.shape)
        addmm_(d_features, d_logits, matrix, logit_scale, overwrite=True)
        grad.features[rows] = d_features if scales is None else d_features.mul_(scales)
    if grad.matrix is not None:
        if relative_scales is not None:
            features = (features * relative_scales).to(features.dtype)
        addmm_(grad.matrix, d_logits.T, features, logit_scale, overwrite=False)


def flatten(products: Sequence[Product[LeafT]]) -> list[LeafT]:
    return [leaf for product in products for leaf in product]


def unflatten(leaves: Sequence[LeafT]) -> tuple[Product[LeafT], ...]:
    return tuple(Product(*pair) for pair in zip(leaves[::2], leaves[1::2], strict=True))
