"""A step's statistics: six sums for each bundle of tensors, added up by group and by slab on the host.

They are the squares of the gradient, of the old weights, of the change and of the new weights, and
the magnitudes of the last two.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from torch_impl._sums import wide_dtype
from torch_impl.optim._shards import Spread, local, spread
from twinspec.optim import Group, StepStats, stats_rows


class Member(NamedTuple):
    group: int
    param: Tensor


class Meter(ABC):
    """Measures one step a bundle of tensors at a time, so that only those need a copy."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._size = max(local(param).numel() for param in params)
        # By the process groups that they are spread over: each number, its group, which of the six
        # it adds to, and the power that it must be raised to.
        self._sums: dict[Spread, list[tuple[Float[Tensor, ""], int, int, int]]] = {
            spread(p): [] for p in params
        }

    def bundles(self, members: Sequence[Member]) -> Iterator[list[Member]]:
        for _, run in itertools.groupby(members, self._key):
            bundle: list[Member] = []
            room = self._size
            for member in run:
                if (size := local(member.param).numel()) > room:
                    yield bundle
                    bundle, room = [], self._size
                bundle.append(member)
                room -= size
            yield bundle

    @abstractmethod
    def hold(self, tensors: Sequence[Tensor]) -> Any:
        """A copy of a bundle in float32 or wider, which lasts until the next call."""

    @abstractmethod
    def record_weights(self, members: Sequence[Member], before: Any) -> None:
        """Take a bundle's sums once it has stepped. `before` is used up."""

    @abstractmethod
    def record_gradients(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        """It may overwrite what is held."""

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

    @abstractmethod
    def _key(self, member: Member) -> object:
        """What a bundle's members have in common."""

    def _totals(self, over: Spread, groups: int) -> Float[Tensor, "groups 6"]:
        sums, rows, columns, powers = zip(*self._sums[over], strict=True)
        device = sums[0].device
        values = torch.stack([x if x.device == device else x.to(device) for x in sums])
        totals = torch.zeros(groups, 6, dtype=torch.float64, device="cpu")
        *cells, exponents = torch.tensor([rows, columns, powers], device="cpu").unbind()
        totals.index_put_(tuple(cells), values.cpu().double() ** exponents, accumulate=True)
        for process_group in over:
            dist.all_reduce(totals := totals.to(device), group=process_group)
        return totals.cpu()


def kind_of(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, wide_dtype(tensor.dtype)


def _ratio(part: float, whole: float) -> float:
    if whole == 0:
        return math.inf if part > 0 else part  # 0 stays 0, and NaN stays NaN
    return part / whole
