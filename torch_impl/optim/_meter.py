"""A step's statistics: six sums for each bucket of tensors, added up by group and by slab on the host.

They are the squared L2 norms of the gradient, the old weights, the change and the new weights, and the
L1 norms of the last two.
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
from torch_impl.optim._shards import ShardGroups, local, spread
from twinspec.optim import Group, StepStats, stats_rows


class Member(NamedTuple):
    group: int
    param: Tensor


class Meter(ABC):
    """Measures one step a bucket of tensors at a time, so that only those need a copy."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._size = max(local(param).numel() for param in params)
        # Keyed by the process groups that shard them. An entry is a number, its parameter group,
        # which of the six sums it adds to, and the power that it must be raised to.
        self._sums: dict[ShardGroups, list[tuple[Float[Tensor, ""], int, int, int]]] = {
            spread(p): [] for p in params
        }

    def buckets(self, members: Sequence[Member]) -> Iterator[list[Member]]:
        for _, run in itertools.groupby(members, self._key):
            bucket: list[Member] = []
            remaining = self._size
            for member in run:
                if (size := local(member.param).numel()) > remaining:
                    yield bucket
                    bucket, remaining = [], self._size
                bucket.append(member)
                remaining -= size
            yield bucket

    @abstractmethod
    def snapshot(self, tensors: Sequence[Tensor]) -> Any:
        """Copies a bucket, in at least float32. The copy is valid until the next call."""

    @abstractmethod
    def record_weights(self, members: Sequence[Member], before: Any) -> None:
        """Records a bucket's sums after its update. It overwrites `before`."""

    @abstractmethod
    def record_gradients(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        """Records the gradients' sums. It may overwrite the latest snapshot."""

    def summarise(self, plan: tuple[Group, ...]) -> StepStats:
        """All sums reach the host in one transfer, or one for each way of sharding."""
        parts = (self._totals(shard_groups, len(plan)) for shard_groups in self._sums)
        by_group = sum(parts).tolist()  # type: ignore[union-attr]
        table = []
        for row in stats_rows(plan):
            totals = map(sum, zip(*(by_group[member] for member in row.members), strict=True))
            grad, old, change, new, change_l1, new_l1 = totals
            ratios = _ratio(change_l1, new_l1), _ratio(change**0.5, old**0.5)
            table.append((grad**0.5, new**0.5, *ratios))
        return StepStats(table, plan)

    @abstractmethod
    def _key(self, member: Member) -> object:
        """What a bucket's members have in common."""

    def _totals(self, shard_groups: ShardGroups, groups: int) -> Float[Tensor, "groups 6"]:
        sums, rows, columns, powers = zip(*self._sums[shard_groups], strict=True)
        device = sums[0].device
        values = torch.stack([x if x.device == device else x.to(device) for x in sums])
        totals = torch.zeros(groups, 6, dtype=torch.float64, device="cpu")
        *cells, exponents = torch.tensor([rows, columns, powers], device="cpu").unbind()
        totals.index_put_(tuple(cells), values.cpu().double() ** exponents, accumulate=True)
        for process_group in shard_groups:
            dist.all_reduce(totals := totals.to(device), group=process_group)
        return totals.cpu()


def device_and_dtype(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, wide_dtype(tensor.dtype)


def _ratio(numerator: float, denominator: float) -> float:
    if denominator == 0:
        return math.inf if numerator > 0 else numerator  # 0 stays 0, and NaN stays NaN
    return numerator / denominator
