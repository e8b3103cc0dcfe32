"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._buckets import Rows, Terms, score_rows, smoothed, take_top_
from torch_impl.distill._shards import VocabularyShard
from torch_impl.distill._targets import Targets


def score_chunk_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    narrow: torch.dtype,
    shard: VocabularyShard | None = None,
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C V"]]:
    """Each row's score, and in the storage of `logits` the gradient of `sum(weight * score)` in them.

    With `weight=None` the second result is scratch. A backend may give it in the dtype `narrow`.
    """
    softcap, smoothing, cap_slope = terms.softcap, terms.label_smoothing, None
    if softcap is not None:
        squashed = logits.div_(softcap).tanh_()
        if weight is not None:
            cap_slope = squashed.square().neg_().add_(1)
        squashed.mul_(softcap)

    own, width = shard.own(targets) if shard else targets, logits.shape[1]
    if shard is None:
        rows = _read_rows_(logits, targets, smoothing)
    else:
        logits = logits if width else logits.new_full((len(logits), 1), -torch.inf)
        rows = shard.read_rows_(logits, targets, own, smoothing)
    score, slope = score_rows(rows, targets, terms)
    if weight is None:
        return score, logits

    d_buckets = weight[:, None] * slope
    d_logits = logits.mul_(d_buckets[:, -1:] / rows.tail_sum)
    d_top = torch.where(own.filled, d_buckets[:, :-1], 0) if shard else d_buckets[:, :-1]
    d_logits.scatter_add_(-1, own.ids, d_top)
    pull = (weight * own.label_weight)[:, None]
    d_logits.scatter_add_(-1, own.label[:, None], (smoothing - 1) * pull)
    if smoothing:
        spread = weight * targets.label_weight * (smoothing / (shard.size if shard else width))
        d_logits.sub_(spread[:, None])
    d_logits = d_logits[:, :width]
    return score, d_logits if cap_slope is None else d_logits.mul_(cap_slope)


def _read_rows_(logits: Float[Tensor, "C V"], targets: Targets, smoothing: float) -> Rows:
    """`logits` become the tail's `exp(logit - tail_peak)`."""
    label = smoothed(logits.gather(-1, targets.label[:, None]), logits, smoothing)
    top = take_top_(logits, targets)
    tail_peak = logits.amax(-1, keepdim=True)
    tail_exp = logits.sub_(torch.where(tail_peak == -torch.inf, 0, tail_peak)).exp_()
    tail_sum = tail_exp.sum(-1, keepdim=True).clamp(min=1)  # below 1 only if the tail is empty
    return Rows(top, label, tail_peak, tail_sum)
