"""A rank's share of the positions and of the vocabulary, and what the ranks exchange.

The vocabulary is divided as by Shoeybi et al. (2019): only a few numbers for each position, and the
gradient of the hidden states, pass between the ranks that share it.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl.distill._buckets import Rows, take_top_
from torch_impl.distill._targets import Targets

Groups: TypeAlias = tuple["dist.ProcessGroup", ...]


class VocabularyShard(NamedTuple):
    """This rank has the tokens from `start` to `stop`, of `size`. No rank has more than `widest`."""

    start: int
    stop: int
    size: int
    widest: int
    groups: Groups

    def own(self, targets: Targets) -> Targets:
        """With this rank's tokens alone, by their index here."""
        filled, has_label = targets.filled & self._holds(targets.ids), self._holds(targets.label)
        return targets._replace(
            ids=torch.where(filled, targets.ids - self.start, 0),
            filled=filled,
            label=torch.where(has_label, targets.label - self.start, 0),
            label_weight=torch.where(has_label, targets.label_weight, 0),
        )

    def read_rows_(
        self, logits: Float[Tensor, "C own"], targets: Targets, own: Targets, smoothing: float
    ) -> Rows:
        """Over the whole vocabulary. `logits` become the tail's `exp(logit - tail_peak)`."""
        label = logits.gather(-1, own.label[:, None])
        label = (1 - smoothing) * torch.where(self._holds(targets.label)[:, None], label, 0)
        if smoothing and self.stop > self.start:
            label += smoothing / self.size * logits.sum(-1, keepdim=True)
        top = torch.where(own.filled, take_top_(logits, own), 0)
        peak = reduce_(logits.amax(-1, keepdim=True), self.groups, dist.ReduceOp.MAX)
        tail = logits.sub_(torch.where(peak == -torch.inf, 0, peak)).exp_().sum(-1, keepdim=True)
        sums = reduce_(torch.cat([top, label, tail], -1), self.groups)
        top = torch.where(targets.filled, sums[:, :-2], -torch.inf)
        return Rows(top, sums[:, -2:-1], peak, sums[:, -1:].clamp(min=1))

    def _holds(self, ids: Tensor) -> Bool[Tensor, "..."]:
        return (ids >= self.start) & (ids < self.stop)


class Division(NamedTuple):
    """How a call is spread over the ranks. By default it is not.

    Attributes:
        batch: The groups whose ranks have other positions.
        copies: Those whose ranks must have the same.
    """

    vocabulary: VocabularyShard | None = None
    batch: Groups = ()
    copies: Groups = ()

    def of_features(self, features: Tensor) -> Tensor:
        """Each shard of the vocabulary gives a part of its gradient."""
        return with_summed_gradient(features, self.vocabulary.groups if self.vocabulary else ())

    def of_weights(self, weights: Tensor) -> Tensor:
        """Each share of the batch gives a part of its gradient."""
        return with_summed_gradient(weights, self.batch)

    def total(self, value: Tensor) -> Tensor:
        """Over the whole batch."""
        apply: Any = _Sum.apply
        return apply(value, self.batch, ()) if self.batch else value

    def check(self, hidden: Float[Tensor, "N D"], targets: Targets, is_broken: bool) -> None:
        """Raises where a rank that goes on would wait for ever, or add up unrelated logits."""
        groups = (*self.batch, *self.copies)
        if reduce_(targets.ids.new_tensor(is_broken), groups, dist.ReduceOp.MAX) and not is_broken:
            raise ValueError("another rank's share of the batch has a bad value, which it names")
        if is_broken or not self.copies:
            return
        places = torch.arange(1, len(hidden) + 1, device=hidden.device) * targets.scored
        tokens = targets.ids.sum(-1) + targets.label + 1
        sizes = hidden.detach().abs().sum(-1, dtype=targets.log_p.dtype).where(targets.scored, 0)
        marks = [places.new_tensor(len(hidden)), (places * tokens).sum(), (places * sizes).nansum()]
        own = torch.stack([mark.double() for mark in marks])
        most, negated = reduce_(torch.stack([own, -own]), self.copies, dist.ReduceOp.MAX)
        differs = (most + negated > most * own.new_tensor([0, 0, 1e-6])).any().long()
        if reduce_(differs, self.batch, dist.ReduceOp.MAX):
            raise ValueError(
                "the ranks that share head have different hidden states or targets. If each has a "
                "batch of its own, as under FSDP2, call bucket_loss inside the forward pass of the "
                "module that holds the head, or pass hidden as a DTensor that is sharded by batch"
            )


def reduce_(tensor: Tensor, groups: Groups, op: Any = None) -> Tensor:
    """By default a sum."""
    for group in groups:
        dist.all_reduce(tensor, dist.ReduceOp.SUM if op is None else op, group)
    return tensor


def with_summed_gradient(tensor: Tensor, groups: Groups) -> Tensor:
    apply: Any = _Sum.apply
    return apply(tensor, (), groups) if groups and tensor.requires_grad else tensor


class _Sum(torch.autograd.Function):
    """Sums a value over some groups, and its gradient over others."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, of_value: Groups, of_gradient: Groups) -> Tensor:
        ctx.groups = of_gradient
        return (
            reduce_(tensor.contiguous().clone(), of_value) if of_value else tensor.view_as(tensor)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        apply: Any = _Sum.apply
        return apply(grad, ctx.groups, ()) if ctx.groups else grad, None, None
