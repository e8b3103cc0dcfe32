"""A step's statistics: six sums for each tensor, added up by group and by slab on the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.optim._groups import Model, group_parameters
from twinspec.optim import AUTO_RULES, Group, GroupRules, StepStats, stats_rows


class Meter:
    """Measures one tensor at a time, through one buffer the size of the largest."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        if strays := [type(p).__name__ for p in params if hasattr(p, "device_mesh")]:
            raise TypeError(f"statistics cannot be taken of a sharded parameter ({strays[0]})")
        self._size = max(param.numel() for param in params)
        self._buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def squares(self, tensor: Tensor) -> Float[Tensor, ""]:
        """The sum of squares. The buffer is overwritten."""
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if not (tensor.is_contiguous() and tensor.dtype == _wide(tensor)):
            tensor = self.hold(tensor)
        return torch.dot(tensor.view(-1), tensor.view(-1))

    def hold(self, tensor: Tensor) -> Tensor:
        """A copy in float32 or wider, which lasts until the buffer's next use."""
        kind = tensor.device, _wide(tensor)
        if kind not in self._buffers:
            self._buffers[kind] = tensor.new_empty(self._size, dtype=kind[1])
        return self._buffers[kind][: tensor.numel()].view(tensor.shape).copy_(tensor)

    def sums(
        self, grad_squares: Tensor | None, before: Tensor, after: Tensor
    ) -> Float[Tensor, "6"]:
        """Squares of the gradient, the old weights, the change and the new; magnitudes of the last two.

        `before` comes from `hold`, and is used up.
        """
        old_squares = self.squares(before)
        change = before.sub_(after)
        change_squares, change_mass = self.squares(change), change.abs_().sum()
        new = before.copy_(after)
        new_squares, new_mass = self.squares(new), new.abs_().sum()
        grad_squares = (
            torch.zeros_like(new_mass) if grad_squares is None else grad_squares.to(new_mass)
        )
        return torch.stack(
            [grad_squares, old_squares, change_squares, new_squares, change_mass, new_mass]
        )


def summarise(plan: tuple[Group, ...], sums: Sequence[Float[Tensor, "6"]]) -> StepStats:
    """`sums` has one entry for each parameter, in the plan's order. They reach the host together."""
    stacked = torch.stack([row.to(sums[0].device) for row in sums]).cpu().double()
    by_group = torch.stack(
        [rows.sum(0) for rows in stacked.split([len(g.param_names) for g in plan])]
    )
    table = []
    for _, members in stats_rows(plan):
        grad, old, change, new, change_mass, new_mass = by_group[members].sum(0).tolist()
        table.append(
            (grad**0.5, new**0.5, _ratio(change_mass, new_mass), _ratio(change**0.5, old**0.5))
        )
    return StepStats(table, plan)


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
        self._params, self._grad_of = [param for group in tensors for param in group], grad_of
        self._before: list[tuple[Tensor | None, Tensor]] = []
        self.last_stats: StepStats | None = None

    @torch.no_grad()
    def __enter__(self) -> Self:
        meter, grads = Meter(self._params), map(self._grad_of, self._params)
        self._before = [
            (None if grad is None else meter.squares(grad), param.clone())
            for param, grad in zip(self._params, grads, strict=True)
        ]
        return self

    @torch.no_grad()
    def __exit__(self, error_type: Any, *_: object) -> None:
        meter, before, self._before = Meter(self._params), self._before, []
        if error_type is None:
            sums = [
                meter.sums(grad_squares, meter.hold(old), param)
                for param, (grad_squares, old) in zip(self._params, before, strict=True)
            ]
            self.last_stats = summarise(self._plan, sums)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _ratio(part: float, whole: float) -> float:
    if whole == 0:
        return math.inf if part > 0 else part  # 0 stays 0, and NaN stays NaN
    return part / whole
