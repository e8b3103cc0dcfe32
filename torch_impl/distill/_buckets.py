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
) -> tuple[Float[Tensor, "C 3"], Float[Tensor, "C K+1"]]:
    """Returns each row's divergence, cross-entropy and z-loss, and their sum's gradient by bucket.

    The gradient leaves out the cross-entropy's direct dependence on the label's logit.
    """
    # Everything is relative to the row's maximum, so a large common offset loses no precision.
    row_max = torch.cat([stats.top, stats.tail_max], dim=-1).amax(-1, keepdim=True)
    buckets = torch.cat([stats.top - row_max, stats.tail_max - row_max + stats.tail_sum.log()], -1)
    log_total = buckets.logsumexp(-1, keepdim=True)
    log_q = buckets - log_total
    log_sum_exp = (row_max + log_total)[:, 0]
    cross_entropy = (log_total - (stats.label - row_max))[:, 0]

    divergence, d_log_q = _divergences.BY_NAME[terms.divergence](targets.log_p, log_q)
    label_term = torch.where(targets.label_weight == 0, 0, targets.label_weight * cross_entropy)
    # At a weight of 0, a square that overflows would give 0 * inf.
    z_term = (
        terms.z_weight * log_sum_exp.square() if terms.z_weight else torch.zeros_like(divergence)
    )
    # log q = bucket - log_sum_exp, and the derivative of log_sum_exp in each bucket is q.
    d_log_sum_exp = targets.label_weight + 2 * terms.z_weight * log_sum_exp - d_log_q.sum(-1)
    d_buckets = d_log_q + d_log_sum_exp[:, None] * log_q.exp()
    return torch.stack([divergence, label_term, z_term], -1), d_buckets
