"""Computes each row's score, and its gradient in the buckets, from a few statistics of the logits."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill import _divergences
from torch_impl.distill._statistics import RowStatistics
from torch_impl.distill._targets import Targets


class Terms(NamedTuple):
    """The terms of the score that share one softmax. A coefficient of 0 switches its term off."""

    divergence: str
    z_weight: float = 0.0
    label_smoothing: float = 0.0


def score_buckets(
    stats: RowStatistics, targets: Targets, terms: Terms
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C K+1"]]:
    """Returns the scores, and their gradient in each bucket's log-sum-exp.

    The gradient leaves out the cross-entropy's direct dependence on the label's logit.
    """
    # Everything is relative to the row's maximum, so a large common offset loses no precision.
    row_max = torch.cat([stats.top, stats.tail_max], dim=-1).amax(-1, keepdim=True)
    buckets = torch.cat([stats.top - row_max, stats.tail_max - row_max + stats.tail_sum.log()], -1)
    log_total = buckets.logsumexp(-1, keepdim=True)
    log_q = buckets - log_total
    log_sum_exp = (row_max + log_total)[:, 0]
    cross_entropy = (log_total - (stats.label - row_max))[:, 0]

    score, d_log_q = _divergences.BY_NAME[terms.divergence](targets.log_p, log_q)
    score = score + torch.where(targets.label_weight == 0, 0, targets.label_weight * cross_entropy)
    # log q = bucket - log_sum_exp, and the derivative of log_sum_exp in each bucket is q.
    d_log_sum_exp = targets.label_weight + 2 * terms.z_weight * log_sum_exp - d_log_q.sum(-1)
    if terms.z_weight:  # Otherwise a square that overflows would give 0 * inf.
        score = score + terms.z_weight * log_sum_exp.square()
    return score, d_log_q + d_log_sum_exp[:, None] * log_q.exp()
