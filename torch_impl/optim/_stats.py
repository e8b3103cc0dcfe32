"""A step's statistics: six sums for each bundle of tensors, added up by group and by slab on the host."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from torch_impl._sums import sum_of_squares
from torch_impl.optim._groups import Model, group_parameters
from torch_impl.optim._shards import Spread, local, spread
from twinspec.optim import AUTO_RULES, Group, GroupRules, StepStats, stats_rows


class Meter:
    """Measures one step, a bundle of tensors at a time, through a buffer the size of the largest."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._size = max(local(param).numel() for param in params)
        self._buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        # By the process groups that they are spread over: each sum, its group, and which of the six.
        self._sums: dict[Spread, list[tuple[Float[Tensor, ""], int, int]]] = {
            spread(p): [] for p in params
        }

    def bundles(self, params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Runs of tensors that fit the buffer together, which spares small ones most calls."""
        for _, run in itertools.groupby(params, lambda param: (_kind(param), spread(param))):
            bundle: list[Tensor] = []
            room = self._size
            for param in run:
                if local(param).numel() > room:
                    yield bundle
                    bundle, room = [], self._size
                bundle.append(param)
                room -= local(param).numel()
            yield bundle

    def record_gradient(self, group: int, param: Tensor, grad: Tensor) -> None:
        """The buffer may be overwritten."""
        grad = local(grad, like=param)
        if grad.is_sparse:
            grad = grad.coalesce().values()
        usable = grad.is_contiguous() and grad.dtype == _kind(grad)[1]
        flat = grad.view(-1) if usable else self.hold([grad]).flat
        self._sums[spread(param)].append((sum_of_squares(flat), group, 0))

    def hold(self, bundle: Sequence[Tensor]) -> "_Held":
        """A copy in float32 or wider, which lasts until the buffer's next use."""
        bundle = list(map(local, bundle))
        kind = _kind(bundle[0])
        sizes = [tensor.numel() for tensor in bundle]
        if kind not in self._buffers:
            self._buffers[kind] = bundle[0].new_empty(self._size, dtype=kind[1])
        flat = self._buffers[kind][: sum(sizes)]
        parts = zip(flat.split_with_sizes(sizes), bundle, strict=True)
        return _Held(flat, [part.view_as(tensor).copy_(tensor) for part, tensor in parts])

    def record_weights(self, group: int, before: "_Held", after: Sequence[Tensor]) -> None:
        """Take a bundle's sums once it has stepped. `before` is used up."""
        flat = before.flat
        pairs = list(zip(before.parts, map(local, after), strict=True))
        old_squares = sum_of_squares(flat)
        for part, param in pairs:
            part.sub_(param)
        change_squares = sum_of_squares(flat)
        change_mass = flat.abs_().sum()
        for part, param in pairs:
            if part.dtype == param.dtype:
                torch.abs(param, out=part)
            else:
                part.copy_(param).abs_()
        sums = old_squares, change_squares, sum_of_squares(flat), change_mass, flat.sum()
        self._sums[spread(after[0])] += [(x, group, column) for column, x in enumerate(sums, 1)]

    def summarise(self, plan: tuple[Group, ...]) -> StepStats:
        """All sums reach the host in one transfer, or one for each way of sharding."""
        by_group = sum(self._totals(over, len(plan)) for over in self._sums).tolist()  # type: ignore[union-attr]
        table = []
        for _, members in stats_rows(plan):
            totals = map(sum, zip(*(by_group[member] for member in members), strict=True))
            grad, old, change, new, change_mass, new_mass = totals
            ratios = _ratio(change_mass, new_mass), _ratio(change**0.5, old**0.5)
            table.append((grad**0.5, new**0.5, *ratios))
        return StepStats(table, plan)

    def _totals(self, over: Spread, groups: int) -> Float[Tensor, "groups 6"]:
        sums, rows, columns = zip(*self._sums[over], strict=True)
        device = sums[0].device
        values = torch.stack(sums if len(self._buffers) == 1 else [x.to(device) for x in sums])
        totals = torch.zeros(groups, 6, dtype=torch.float64, device="cpu")
        cells = torch.tensor([rows, columns], device="cpu").unbind()
        totals.index_put_(cells, values.cpu().double(), accumulate=True)
        for process_group in over:
            dist.all_reduce(totals := totals.to(device), group=process_group)
        return totals.cpu()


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
                self._meter.record_gradient(group, param, grad)
        self._before = [local(param).clone() for _, param in self._members]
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
