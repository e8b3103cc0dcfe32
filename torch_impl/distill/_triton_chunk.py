"""`_chunk`'s work in two passes over the logits, the second of which also narrows the gradient."""

import contextlib
from typing import Any

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _kernels
from torch_impl.distill._buckets import Rows, Terms, score_rows, smoothed, take_top_
from torch_impl.distill._targets import Targets


def score_chunk_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    narrow: torch.dtype,
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C V"]]:
    softcap, smoothing = terms.softcap, terms.label_smoothing
    if softcap is not None:
        logits.div_(softcap).tanh_()
    scale = logits.new_full((), softcap or 1)  # as a tensor, since Triton makes a number float32
    label = logits.gather(-1, targets.label[:, None])
    target = smoothed(label, logits, smoothing)
    top = take_top_(logits, targets)
    tail_peak = torch.empty_like(label)
    tail_sum = torch.empty_like(label)
    _launch(_kernels.tail_statistics, logits, scale, tail_peak, tail_sum)
    rows = Rows(scale * top, scale * target, tail_peak, tail_sum.clamp(min=1))
    score, slope = score_rows(rows, targets, terms)
    if weight is None:
        return score, logits

    # The teacher's ids and the label are finished here, so that each is rounded only once.
    d_buckets = weight[:, None] * slope
    pull = (weight * targets.label_weight)[:, None]
    pull, spread = pull * (1 - smoothing), pull * (smoothing / logits.shape[1])
    shift = torch.where(tail_peak == -torch.inf, 0, tail_peak)
    tail_slope = d_buckets[:, -1:] / rows.tail_sum
    is_label = targets.filled & (targets.ids == targets.label[:, None])
    own_slot = ~is_label.any(-1, keepdim=True)
    ids = torch.cat([targets.ids, targets.label[:, None]], -1).where(
        torch.cat([targets.filled, own_slot], -1), -1
    )
    values = torch.cat(
        [d_buckets[:, :-1] - pull * is_label, tail_slope * (scale * label - shift).exp() - pull], -1
    ).sub_(spread)
    if softcap is not None:
        values *= 1 - torch.cat([top, label], -1).square()
    out = logits.view(narrow)[:, : logits.shape[1]]
    slots = ids.shape[1]
    options = {"CAPPED": softcap is not None, "SLOTS": triton.next_power_of_2(slots)}
    _launch(
        _kernels.write_gradient,
        logits,
        scale,
        shift,
        tail_slope,
        spread,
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
