"""From a row's few numbers to its score and their gradients. Both backends share it."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _divergences
from torch_impl.distill._targets import Targets


class Terms(NamedTuple):
    """The settings that a chunk is scored under."""

    divergence: str
    z_weight: float
    label_smoothing: float
    softcap: float | None


class Rows(NamedTuple):
    """All that a score needs of the logits.

    `label` is the label's logit, smoothed. `tail_sum` is that of `exp(logit - tail_peak)`.
    """

    top: Float[Tensor, "C K"]
    label: Float[Tensor, "C 1"]
    tail_peak: Float[Tensor, "C 1"]
    tail_sum: Float[Tensor, "C 1"]


def score_rows(
    rows: Rows, targets: Targets, terms: Terms
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C K+1"]]:
    """The scores, and their gradient in each bucket's log-sum-exp. The label's own logit is left out."""
    z_weight = terms.z_weight
    # Everything is taken relative to the row's peak, so a large common offset costs no digits.
    peak = torch.cat([rows.top, rows.tail_peak], dim=-1).amax(-1, keepdim=True)
    buckets = torch.cat([rows.top - peak, rows.tail_peak - peak + rows.tail_sum.log()], dim=-1)
    log_total = buckets.logsumexp(-1, keepdim=True)
    log_q = buckets - log_total
    log_sum_exp = (peak + log_total)[:, 0]
    cross_entropy = (log_total - (rows.label - peak))[:, 0]

    score, slope = _divergences.BY_NAME[terms.divergence](targets.log_p, log_q)
    score = score + torch.where(targets.label_weight == 0, 0, targets.label_weight * cross_entropy)
    # log q = bucket - log_sum_exp, and the derivative of log_sum_exp in each bucket is q.
    d_log_sum_exp = targets.label_weight + 2 * z_weight * log_sum_exp - slope.sum(-1)
    if z_weight:  # else a square that overflows would give 0 * inf
        score = score + z_weight * log_sum_exp.square()
    return score, slope + d_log_sum_exp[:, None] * log_q.exp()


def smoothed(
    label: Float[Tensor, "C 1"], logits: Float[Tensor, "C V"], smoothing: float
) -> Float[Tensor, "C 1"]:
    """The mean logit under the smoothed label."""
    if not smoothing:
        return label
    return (1 - smoothing) * label + smoothing * logits.mean(-1, keepdim=True)


def take_top_(logits: Float[Tensor, "C V"], targets: Targets) -> Float[Tensor, "C K"]:
    """The logits of the teacher's ids. They become -inf, which leaves the tail."""
    top = torch.where(targets.filled, logits.gather(-1, targets.ids), -torch.inf)
    # Adding, rather than assigning, lets the empty slots point harmlessly at token 0.
    logits.scatter_add_(
        -1, targets.ids, torch.zeros_like(top).masked_fill_(targets.filled, -torch.inf)
    )
    return top
