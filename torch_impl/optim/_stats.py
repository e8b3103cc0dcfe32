"""A step's statistics: six sums for each bundle of tensors, added up by group and by slab on the host."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.optim._groups import Model, group_parameters
from twinspec.optim import AUTO_RULES, Group, GroupRules, StepStats, stats_rows


class Meter:
    """Measures one step, a bundle of tensors at a time, through a buffer the size of the largest."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        if strays := [type(p).__name__ for p in params if hasattr(p, "device_mesh")]:
            raise TypeError(f"statistics cannot be taken of a sharded parameter ({strays[0]})")
        self._size = max(param.numel() for param in params)
        self._buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._sums: list[Float[Tensor, ""]] = []
        self._cells: list[tuple[int, int]] = []  # each sum's group, and which of the six it is

    def bundles(self, params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Runs of tensors that fit the buffer together, which spares small ones most calls."""
        for _, run in itertools.groupby(params, _kind):
            bundle: list[Tensor] = []
            room = self._size
            for param in run:
                if param.numel() > room:
                    yield bundle
                    bundle, room = [], self._size
                bundle.append(param)
                room -= param.numel()
            yield bundle

    def record_gradient(self, group: int, grad: Tensor) -> None:
        """The buffer may be overwritten."""
        if grad.is_sparse:
            grad = grad.coalesce().values()
        usable = grad.is_contiguous() and grad.dtype == _kind(grad)[1]
        flat = grad.view(-1) if usable else self.hold([grad]).flat
        self._sums.append(torch.dot(flat, flat))
        self._cells.append((group, 0))

    def hold(self, bundle: Sequence[Tensor]) -> "_Held":
        """A copy in float32 or wider, which lasts until the buffer's next use."""
        kind, sizes = _kind(bundle[0]), [tensor.numel() for tensor in bundle]
        if kind not in self._buffers:
            self._buffers[kind] = bundle[0].new_empty(self._size, dtype=kind[1])
        flat = self._buffers[kind][: sum(sizes)]
        parts = zip(flat.split_with_sizes(sizes), bundle, strict=True)
        return _Held(flat, [part.view_as(tensor).copy_(tensor) for part, tensor in parts])

    def record_weights(self, group: int, before: "_Held", after: Sequence[Tensor]) -> None:
        """Take a bundle's sums once it has stepped. `before` is used up."""
        flat, pairs = before.flat, list(zip(before.parts, after, strict=True))
        old_squares = torch.dot(flat, flat)
        for part, param in pairs:
            part.sub_(param)
        change_squares, change_mass = torch.dot(flat, flat), flat.abs_().sum()
        for part, param in pairs:
            if part.dtype == param.dtype:
                torch.abs(param, out=part)
            else:
                part.copy_(param).abs_()
        self._sums += [old_squares, change_squares, torch.dot(flat, flat), change_mass, flat.sum()]
        self._cells += [(group, column) for column in range(1, 6)]

    def summarise(self, plan: tuple[Group, ...]) -> StepStats:
        """All sums reach the host in one transfer."""
        device = self._sums[0].device
        sums = self._sums if len(self._buffers) == 1 else [one.to(device) for one in self._sums]
        by_group = [[0.0] * 6 for _ in plan]
        for (group, column), value in zip(self._cells, torch.stack(sums).tolist(), strict=True):
            by_group[group][column] += value
        table = []
        for _, members in stats_rows(plan):
            totals = map(sum, zip(*(by_group[member] for member in members), strict=True))
            grad, old, change, new, change_mass, new_mass = totals
            ratios = _ratio(change_mass, new_mass), _ratio(change**0.5, old**0.5)
            table.append((grad**0.5, new**0.5, *ratios))
        return StepStats(table, plan)


class _Held(NamedTuple):
    flat: Float[Tensor, "elements"]
    parts: list[Tensor]  # views of `flat`, in the shapes of a bundle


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
        self._members = [(index, param) for index, group in enumerate(tensors) for param in group]
        self._grad_of = grad_of
        self.last_stats: StepStats | None = None

    @torch.no_grad()
    def __enter__(self) -> Self:
        self._meter = Meter([param for _, param in self._members])
        for group, param in self._members:
            if (grad := self._grad_of(param)) is not None:
                self._meter.record_gradient(group, grad)
        self._before = [param.clone() for _, param in self._members]
        return self

    @torch.no_grad()
    def __exit__(self, error_type: Any, *_: object) -> None:
        meter, before = self._meter, self._before
        del self._meter, self._before
        if error_type is None:
            for (group, param), old in zip(self._members, before, strict=True):
                meter.record_weights(group, meter.hold([old]), [param])
            self.last_stats = meter.summarise(self._plan)


def _kind(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, torch.promote_types(tensor.dtype, torch.float32)


def _ratio(part: float, whole: float) -> float:
    if whole == 0:
        return math.inf if part > 0 else part  # 0 stays 0, and NaN stays NaN
    return part / whole
