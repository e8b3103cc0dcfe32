"""The loop over chunks of positions, with every matrix product of the forward and backward pass.

The logits are a sum of products `features @ matrix.T`: the head, the Markov term and the bias.
`factors` lists them flat, as `[features, matrix, features, matrix, ...]`.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _chunk
from torch_impl.distill._buckets import Terms
from torch_impl.distill._float16 import Scaling
from torch_impl.distill._shards import VocabularyShard
from torch_impl.distill._targets import Targets
from torch_impl.distill._temperature import score_softened_
from twinspec.distill import even_chunk_size

# In elements. BLAS fills rows that start on a cache line much faster, and 50257 is odd.
_ROW_ALIGNMENT = 16


def sweep(
    factors: list[Tensor],
    wanted: list[bool],
    weight: Float[Tensor, "N"],
    targets: list[Tensor],
    divergence: str,
    z_weight: float,
    temperature: float,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    chunk_limit: int,
    backend: str,
    shard: VocabularyShard | None = None,
) -> list[Tensor]:
    """Return the scores, then the gradient of `sum(weight * scores)` in each wanted factor.

    The arguments are flat because this is also the schema of `sweep_op`, which takes no shard.
    """
    score_chunk_ = partial(_chunk.score_chunk_, shard=shard) if shard else _scorer(backend)
    scored, *_, label_weight = targets
    terms = Terms(divergence, z_weight, label_smoothing, softcap)
    if temperature != 1:
        has_labels = scored.is_meta or bool((label_weight * scored).any())
        score_chunk_ = partial(score_softened_, score_chunk_, temperature, has_labels)
    scored_rows = scored.long() if scored.is_meta else scored.nonzero()[:, 0]
    chunk_size = even_chunk_size(len(scored_rows), chunk_limit)
    vocabulary = len(factors[1])
    buffer = weight.new_empty(chunk_size, vocabulary + -vocabulary % _ROW_ALIGNMENT)[:, :vocabulary]
    scores = torch.zeros_like(weight)
    dtypes = {factor.dtype for factor, want in zip(factors, wanted, strict=True) if want}
    narrow = weight.dtype  # float16 must be scaled first
    if len(dtypes) == 1 and torch.float16 not in dtypes:
        (narrow,) = dtypes
    grads = {
        index: weight.new_zeros(factor.shape)
        for index, factor in enumerate(factors)
        if wanted[index]
    }
    matrices = (grad for index, grad in grads.items() if index % 2)
    scaling = Scaling(matrices) if torch.float16 in dtypes else None

    for start in range(0, len(scored_rows), chunk_size):
        rows = scored_rows[start : start + chunk_size]
        logits = buffer[: len(rows)]
        products = [
            (index, factors[index][rows], factors[index + 1]) for index in range(0, len(factors), 2)
        ]
        for index, features, matrix in products:
            _add_product_(logits, features, matrix.T, logit_scale, overwrite=index == 0)
        scores[rows], gradient = score_chunk_(
            logits,
            Targets(*(field[rows] for field in targets)),
            weight[rows] if grads else None,
            terms,
            narrow,
        )
        scales, shares = scaling.normalize_(gradient) if scaling else (None, None)
        for index, features, matrix in products:
            if not (wanted[index] or wanted[index + 1]):
                continue
            d_logits = gradient.to(matrix.dtype)
            if wanted[index]:
                d_features = logits.new_empty(features.shape)
                _add_product_(d_features, d_logits, matrix, logit_scale, overwrite=True)
                grads[index][rows] = d_features if scales is None else d_features.mul_(scales)
            if wanted[index + 1]:
                features = features if shares is None else (features * shares).to(features.dtype)
                _add_product_(grads[index + 1], d_logits.T, features, logit_scale, overwrite=False)
    if scaling:
        scaling.finish_()
    return [scores, *grads.values()]


def _scorer(backend: str) -> Any:
    # "auto" is to pick the kernels once they have passed the twin checks on a GPU.
    if backend != "triton":
        return _chunk.score_chunk_
    try:
        from torch_impl.distill._triton_chunk import score_chunk_
    except ModuleNotFoundError as error:
        raise ValueError(f"backend is 'triton', which needs the gpu extra: {error}") from None
    return score_chunk_


def _add_product_(
    total: Float[Tensor, "I K"],
    left: Float[Tensor, "I J"],
    right: Float[Tensor, "J K"],
    scale: float,
    *,
    overwrite: bool,
) -> None:
    beta = 0 if overwrite else 1
    if left.dtype != total.dtype and left.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=beta, alpha=scale, out=total)
    else:
        left, right = left.to(total.dtype), right.to(total.dtype)
        torch.addmm(total, left, right, beta=beta, alpha=scale, out=total)


# The loop's length depends on the mask, so `torch.compile` is given it as one opaque operator.
sweep_op = torch.library.custom_op(
    "gradtwin::bucket_sweep",
    sweep,
    mutates_args=(),
    schema="(Tensor[] factors, bool[] wanted, Tensor weight, Tensor[] targets, str divergence, "
    "float z_weight, float temperature, float label_smoothing, float logit_scale, "
    "float? softcap, SymInt chunk_limit, str backend) -> Tensor[]",
)


@sweep_op.register_fake
def _sweep_shapes(
    factors: list[Tensor], wanted: list[bool], weight: Float[Tensor, "N"], *_: object
) -> list[Tensor]:
    shapes = [factor.shape for factor, want in zip(factors, wanted, strict=True) if want]
    return [torch.zeros_like(weight), *(weight.new_empty(shape) for shape in shapes)]
