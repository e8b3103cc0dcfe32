"""Reduces each row of logits to the few statistics that its score depends on."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._shards import VocabularyShard, all_reduce_
from torch_impl.distill._targets import Targets


class RowStatistics(NamedTuple):
    """What the score needs to know about each row of logits, over the whole vocabulary.

    Attributes:
        top: The logits of the teacher's ids, and -inf in an empty slot.
        label: The label's logit. With label smoothing, the mean logit under the smoothed label.
        tail_max: The largest logit in the tail.
        tail_sum: The sum of `exp(logit - tail_max)` over the tail.
    """

    top: Float[Tensor, "C K"]
    label: Float[Tensor, "C 1"]
    tail_max: Float[Tensor, "C 1"]
    tail_sum: Float[Tensor, "C 1"]


def row_statistics_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    local: Targets,
    shard: VocabularyShard | None,
    smoothing: float,
) -> tuple[RowStatistics, Float[Tensor, "C V"]]:
    """Returns the statistics, and the tail's `exp(logit - tail_max)` in the storage of `logits`.

    `local` is `targets` with indices into this rank's shard of the vocabulary.
    """
    if shard is not None:
        return _sharded_statistics_(logits, targets, local, shard, smoothing), logits
    label = smoothed_label(logits.gather(-1, targets.label[:, None]), logits, smoothing)
    top = take_top_(logits, targets)
    tail_max = logits.amax(-1, keepdim=True)
    tail_exp = logits.sub_(torch.where(tail_max == -torch.inf, 0, tail_max)).exp_()
    tail_sum = tail_exp.sum(-1, keepdim=True).clamp(min=1)  # below 1 only if the tail is empty
    return RowStatistics(top, label, tail_max, tail_sum), tail_exp


def smoothed_label(
    label: Float[Tensor, "C 1"], logits: Float[Tensor, "C V"], smoothing: float
) -> Float[Tensor, "C 1"]:
    """Returns the mean logit under the smoothed label."""
    if not smoothing:
        return label
    return (1 - smoothing) * label + smoothing * logits.mean(-1, keepdim=True)


def take_top_(logits: Float[Tensor, "C V"], targets: Targets) -> Float[Tensor, "C K"]:
    """Returns the logits of the teacher's ids, and sets them to -inf, which leaves the tail."""
    top = torch.where(targets.filled, logits.gather(-1, targets.ids), -torch.inf)
    # Adding, rather than assigning, lets the empty slots point harmlessly at token 0.
    logits.scatter_add_(
        -1, targets.ids, torch.zeros_like(top).masked_fill_(targets.filled, -torch.inf)
    )
    return top


def _sharded_statistics_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    local: Targets,
    shard: VocabularyShard,
    smoothing: float,
) -> RowStatistics:
    """Takes two all-reduces: one for the maximum, and one for all the sums."""
    label = logits.gather(-1, local.label[:, None])
    label = (1 - smoothing) * torch.where(shard.contains(targets.label)[:, None], label, 0)
    if smoothing and shard.stop > shard.start:
        label += smoothing / shard.vocabulary * logits.sum(-1, keepdim=True)
    top = torch.where(local.filled, take_top_(logits, local), 0)
    tail_max = all_reduce_(logits.amax(-1, keepdim=True), shard.groups, dist.ReduceOp.MAX)
    tail_exp = logits.sub_(torch.where(tail_max == -torch.inf, 0, tail_max)).exp_()
    sums = all_reduce_(torch.cat([top, label, tail_exp.sum(-1, keepdim=True)], -1), shard.groups)
    top = torch.where(targets.filled, sums[:, :-2], -torch.inf)
    return RowStatistics(top, sums[:, -2:-1], tail_max, sums[:, -1:].clamp(min=1))
