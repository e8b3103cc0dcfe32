"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _divergences
from torch_impl.distill._targets import Targets


def score_chunk_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    *,
    divergence: str,
    z_weight: float,
    softcap: float | None,
) -> Float[Tensor, "C"]:
    """Score each row, and overwrite `logits` with the gradient of `sum(weight * score)` in them.

    With `weight=None` no gradient is computed and `logits` is left as scratch.
    """
    cap_slope = None
    if softcap is not None:
        squashed = logits.div_(softcap).tanh_()
        if weight is not None:
            cap_slope = squashed.square().neg_().add_(1)
        squashed.mul_(softcap)

    label_logit = logits.gather(-1, targets.label[:, None])
    top = torch.where(targets.filled, logits.gather(-1, targets.ids), -math.inf)

    # Adding, rather than assigning, lets the empty slots point harmlessly at token 0.
    logits.scatter_add_(
        -1, targets.ids, torch.zeros_like(top).masked_fill_(targets.filled, -math.inf)
    )
    tail_peak = logits.amax(-1, keepdim=True)
    tail_exp = logits.sub_(torch.where(tail_peak == -math.inf, 0, tail_peak)).exp_()
    tail_sum = tail_exp.sum(-1, keepdim=True).clamp(min=1)  # below 1 only if the tail is empty

    # Everything is taken relative to the row's peak, so a large common offset costs no digits.
    peak = torch.cat([top, tail_peak], dim=-1).amax(-1, keepdim=True)
    buckets = torch.cat([top - peak, tail_peak - peak + tail_sum.log()], dim=-1)
    log_total = buckets.logsumexp(-1, keepdim=True)
    log_q = buckets - log_total
    log_sum_exp = (peak + log_total)[:, 0]
    cross_entropy = (log_total - (label_logit - peak))[:, 0]

    score, slope = _divergences.BY_NAME[divergence](targets.log_p, log_q)
    score = score + torch.where(targets.label_weight == 0, 0, targets.label_weight * cross_entropy)
    score = score + z_weight * log_sum_exp.square()
    if weight is None:
        return score

    # log q = bucket - log_sum_exp, and the derivative of log_sum_exp in each bucket is q.
    d_log_sum_exp = targets.label_weight + 2 * z_weight * log_sum_exp - slope.sum(-1)
    d_buckets = weight[:, None] * (slope + d_log_sum_exp[:, None] * log_q.exp())
    d_logits = tail_exp.mul_(d_buckets[:, -1:] / tail_sum)
    d_logits.scatter_add_(-1, targets.ids, d_buckets[:, :-1])
    d_logits.scatter_add_(-1, targets.label[:, None], -(weight * targets.label_weight)[:, None])
    if cap_slope is not None:
        d_logits.mul_(cap_slope)
    return score
