"""Slab statistics for any optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torch_impl.devices import on_accelerator
from torch_impl.optim._buffer_meter import BufferMeter
from torch_impl.optim._foreach_meter import ForeachMeter
from torch_impl.optim._groups import Model, group_parameters
from torch_impl.optim._meter import Member, Meter
from torch_impl.optim._shards import local
from twinspec.optim import AUTO_RULES, GroupRules, StepStats


def make_meter(params: Sequence[Tensor]) -> Meter:
    return ForeachMeter(params) if any(map(on_accelerator, params)) else BufferMeter(params)


class StatsRecorder:
    """Collects `SlabAdamW`'s statistics for any other optimizer, whose step goes in a `with` block.

    It holds a copy of the weights inside the block, since it cannot update one tensor at a time. One
    recorder can be used for many steps.

    Args:
        model: A module, or its named parameters. Those with `requires_grad=False` are left out.
        rules: The rules that assign each parameter a slab and a role.
        lr_scales: Only splits the groups, as `build_groups` does with the same keys.
        grad_of: Returns a parameter's gradient, or None. It is called on entering the block.

    Attributes:
        last_stats: The statistics of the latest block that ended without an error, or None.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import StatsRecorder
        >>> weight = torch.ones(4, requires_grad=True)
        >>> weight.sum().backward()
        >>> with StatsRecorder({"weight": weight}) as recorder:
        ...     torch.optim.SGD([weight], lr=0.25).step()
        >>> stats = recorder.last_stats.slabs["shared"]
        >>> stats.grad_norm, stats.update_ratio_l2
        (2.0, 0.25)
    """

    def __init__(
        self,
        model: Model,
        *,
        rules: GroupRules = AUTO_RULES,
        lr_scales: Mapping[str, float] | None = None,
        grad_of: Callable[[Tensor], Tensor | None] = lambda param: param.grad,
    ) -> None:
        self._plan, tensors = group_parameters(model, rules, lr_scales=lr_scales)
        self._members = [
            Member(index, param) for index, group in enumerate(tensors) for param in group
        ]
        self._grad_of = grad_of
        self.last_stats: StepStats | None = None

    @torch.no_grad()
    def __enter__(self) -> Self:
        self._meter = make_meter([param for _, param in self._members])
        self._buckets = list(self._meter.buckets(self._members))
        for bucket in self._buckets:
            found = [(x, grad) for x in bucket if (grad := self._grad_of(x.param)) is not None]
            self._meter.record_gradients([x for x, _ in found], [grad for _, grad in found])
        self._before = [torch._foreach_mul([local(x.param) for x in b], 1) for b in self._buckets]
        return self

    @torch.no_grad()
    def __exit__(self, error_type: Any, *_: object) -> None:
        meter, before = self._meter, self._before
        del self._meter, self._before
        if error_type is None:
            for bucket, old in zip(self._buckets, before, strict=True):
                meter.record_weights(bucket, meter.snapshot(old))
            self.last_stats = meter.summarise(self._plan)
