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
    """Gives `SlabAdamW`'s statistics for any other optimizer: put its step in `with recorder:`.

    It cannot step one tensor at a time, so it holds a copy of the weights while the step runs.

    Example:
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> model(torch.ones(4)).backward()
        >>> with StatsRecorder(model) as recorder:
        ...     torch.optim.SGD(model.parameters(), 0.1).step()
        >>> recorder.last_stats.slabs["shared"].grad_norm
        2.0

    Args:
        model: A module, or its named parameters.
        rules: The grouping.
        lr_scales: Only to split the groups as `build_groups` does with the same keys.
        grad_of: Returns a parameter's gradient, or None. It is read before the step.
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
        self._bundles = list(self._meter.bundles(self._members))
        for bundle in self._bundles:
            found = [(x, grad) for x in bundle if (grad := self._grad_of(x.param)) is not None]
            self._meter.record_gradients([x for x, _ in found], [grad for _, grad in found])
        self._before = [torch._foreach_mul([local(x.param) for x in b], 1) for b in self._bundles]
        return self

    @torch.no_grad()
    def __exit__(self, error_type: Any, *_: object) -> None:
        meter, before = self._meter, self._before
        del self._meter, self._before
        if error_type is None:
            for bundle, old in zip(self._bundles, before, strict=True):
                meter.record_weights(bundle, meter.hold(old))
            self.last_stats = meter.summarise(self._plan)
