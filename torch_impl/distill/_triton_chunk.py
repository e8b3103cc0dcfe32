"""`_chunk.score_softmax_` in two passes over the logits. The second also casts the gradient."""

import contextlib
from typing import Any

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _kernels
from torch_impl.distill._buckets import Terms, score_buckets
from torch_impl.distill._statistics import RowStatistics, smoothed_label, take_top_
from torch_impl.distill._targets import Targets


def score_softmax_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    shard: None,
    softcap: float | None,
    grad_dtype: torch.dtype,
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C V"]]:
    smoothing = terms.label_smoothing
    if softcap is not None:
        logits.div_(softcap).tanh_()
    scale = logits.new_full((), softcap or 1)  # as a tensor, since Triton makes a number float32
    label = logits.gather(-1, targets.label[:, None])
    smoothed = smoothed_label(label, logits, smoothing)
    top = take_top_(logits, targets)
    tail_max = torch.empty_like(label)
    tail_sum = torch.empty_like(label)
    _launch(_kernels.tail_statistics, logits, scale, tail_max, tail_sum)
    stats = RowStatistics(scale * top, scale * smoothed, tail_max, tail_sum.clamp(min=1))
    score, d_buckets = score_buckets(stats, targets, terms)
    if weight is None:
        return score, logits

    # The gradient at the teacher's ids and the label is computed here, so it is rounded only once.
    d_buckets = weight[:, None] * d_buckets
    label_weight = (weight * targets.label_weight)[:, None]
    label_grad = label_weight * (1 - smoothing)
    uniform_grad = label_weight * (smoothing / logits.shape[1])
    shift = torch.where(tail_max == -torch.inf, 0, tail_max)
    tail_grad = d_buckets[:, -1:] / stats.tail_sum
    is_label = targets.filled & (targets.ids == targets.label[:, None])
    label_is_in_tail = ~is_label.any(-1, keepdim=True)
    ids = torch.cat([targets.ids, targets.label[:, None]], -1).where(
        torch.cat([targets.filled, label_is_in_tail], -1), -1
    )
    d_top = d_buckets[:, :-1] - label_grad * is_label
    d_label = tail_grad * (scale * label - shift).exp() - label_grad
    values = torch.cat([d_top, d_label], -1).sub_(uniform_grad)
    if softcap is not None:
        values *= 1 - torch.cat([top, label], -1).square()
    out = logits.view(grad_dtype)[:, : logits.shape[1]]
    slots = ids.shape[1]
    options = {"CAPPED": softcap is not None, "SLOTS": triton.next_power_of_2(slots)}
    _launch(
        _kernels.write_gradient,
        logits,
        scale,
        shift,
        tail_grad,
        uniform_grad,
        ids,
        values,
        slots,
        out,
        out.stride(0),
        **options,
    )
    return score, out


def _launch(kernel: Any, logits: Float[Tensor, "C V"], *arguments: Any, **options: Any) -> None:
    if not (logits.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(
            f"backend is 'triton', but the tensors are on {logits.device}; move them to a GPU, or "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    rows, vocabulary = logits.shape
    block = min(_kernels.BLOCK, triton.next_power_of_2(vocabulary))
    with torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext():
        kernel[(rows,)](
            logits,
            logits.stride(0),
            *arguments,
            **options,
            VOCABULARY=vocabulary,
            BLOCK=block,
            num_warps=_kernels.WARPS,
        )
