"""Describes how positions and vocabulary are sharded over the ranks, and what the ranks exchange.

The vocabulary is sharded as in Megatron-LM (Shoeybi et al., 2019): its ranks exchange only a few
numbers for each position, and the gradient of the hidden states.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_impl.distill._targets import Targets

Groups: TypeAlias = tuple["dist.ProcessGroup", ...]


class VocabularyShard(NamedTuple):
    """This rank's part of the vocabulary.

    Attributes:
        start: Its first token.
        stop: One past its last token.
        vocabulary: The number of tokens on all ranks together.
        max_size: The most tokens on any rank.
        groups: The process groups whose ranks hold the other tokens.
    """

    start: int
    stop: int
    vocabulary: int
    max_size: int
    groups: Groups

    def contains(self, ids: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        return (ids >= self.start) & (ids < self.stop)


class Layout(NamedTuple):
    """How a call is sharded. By default it is not.

    Attributes:
        batch: The process groups whose ranks hold different positions.
        vocabulary: This rank's part of the vocabulary.
        replicas: The process groups whose ranks must hold the same positions.
    """

    batch: Groups = ()
    vocabulary: VocabularyShard | None = None
    replicas: Groups = ()


def local_targets(targets: Targets, shard: VocabularyShard | None) -> Targets:
    """Renumbers the ids and labels within this rank's shard, and disables those of other ranks."""
    if shard is None:
        return targets
    filled, has_label = targets.filled & shard.contains(targets.ids), shard.contains(targets.label)
    return targets._replace(
        ids=torch.where(filled, targets.ids - shard.start, 0),
        filled=filled,
        label=torch.where(has_label, targets.label - shard.start, 0),
        label_weight=torch.where(has_label, targets.label_weight, 0),
    )


def all_sum(value: Tensor, groups: Groups) -> Tensor:
    """Sums `value` over the ranks. The gradient passes through unchanged."""
    apply: Any = _Sum.apply
    return apply(value, groups, ()) if groups else value


def with_summed_gradient(value: Tensor, groups: Groups) -> Tensor:
    """Returns `value` unchanged. Its gradient is summed over the ranks."""
    apply: Any = _Sum.apply
    return apply(value, (), groups) if groups and value.requires_grad else value


def all_reduce_(value: Tensor, groups: Groups, op: Any = None) -> Tensor:
    """Reduces in place and outside autograd. The default `op` is a sum."""
    for group in groups:
        dist.all_reduce(value, dist.ReduceOp.SUM if op is None else op, group)
    return value


def check_ranks(
    hidden: Float[Tensor, "N D"], targets: Targets, is_invalid: bool, layout: Layout
) -> None:
    """Raises on a rank that would otherwise hang in a collective, or sum unrelated logits."""
    groups, maximum = (*layout.batch, *layout.replicas), dist.ReduceOp.MAX
    if all_reduce_(targets.ids.new_tensor(is_invalid), groups, maximum) and not is_invalid:
        raise ValueError("another rank's share of the batch has a bad value, which it names")
    if is_invalid or not layout.replicas:
        return
    # Replicas compare three checksums: of the batch's size, its tokens and its hidden states.
    order = torch.arange(1, len(hidden) + 1, device=hidden.device) * targets.scored
    tokens = targets.ids.sum(-1) + targets.label + 1
    norms = hidden.detach().abs().sum(-1, dtype=targets.log_p.dtype).where(targets.scored, 0)
    checksums = [order.new_tensor(len(hidden)), (order * tokens).sum(), (order * norms).nansum()]
    local = torch.stack([checksum.double() for checksum in checksums])
    highest, minus_lowest = all_reduce_(torch.stack([local, -local]), layout.replicas, maximum)
    differs = (highest + minus_lowest > highest * local.new_tensor([0, 0, 1e-6])).any().long()
    if all_reduce_(differs, layout.batch, maximum):
        raise ValueError(
            "the ranks that share head have different hidden states or targets. If each has a "
            "batch of its own, as under FSDP2, call bucket_loss inside the forward pass of the "
            "module that holds the head, or pass hidden as a DTensor that is sharded by batch"
        )


class _Sum(torch.autograd.Function):
    """Sums a value over some process groups, and its gradient over others."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, value_groups: Groups, grad_groups: Groups) -> Tensor:
        ctx.groups = grad_groups
        if not value_groups:
            return value.view_as(value)
        return all_reduce_(value.contiguous().clone(), value_groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_sum(grad, ctx.groups), None, None
