"""A step's six sums on a CPU, through one buffer the size of the largest tensor.

The cost is the memory traffic of ten short passes, which other reductions such as `_foreach_norm` do
not lower.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl._sums import sum_of_squares
from torch_impl.optim._meter import Member, Meter, device_and_dtype
from torch_impl.optim._shards import local, spread


class _Snapshot(NamedTuple):
    flat: Float[Tensor, "elements"]
    parts: list[Tensor]  # views of `flat`, in the shapes of a bucket


class BufferMeter(Meter):
    """A bucket is from one group and is reduced as one tensor, which saves calls for small tensors."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__(params)
        self._buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def snapshot(self, tensors: Sequence[Tensor]) -> _Snapshot:
        bucket = list(map(local, tensors))
        kind = device_and_dtype(bucket[0])
        sizes = [tensor.numel() for tensor in bucket]
        if kind not in self._buffers:
            self._buffers[kind] = bucket[0].new_empty(self._size, dtype=kind[1])
        flat = self._buffers[kind][: sum(sizes)]
        parts = zip(flat.split_with_sizes(sizes), bucket, strict=True)
        return _Snapshot(flat, [part.view_as(tensor).copy_(tensor) for part, tensor in parts])

    def record_weights(self, members: Sequence[Member], before: _Snapshot) -> None:
        flat = before.flat
        pairs = list(zip(before.parts, (local(param) for _, param in members), strict=True))
        old_squares = sum_of_squares(flat)
        for part, param in pairs:
            part.sub_(param)
        change_squares = sum_of_squares(flat)
        change_l1 = flat.abs_().sum()
        for part, param in pairs:
            if part.dtype == param.dtype:
                torch.abs(param, out=part)
            else:
                part.copy_(param).abs_()
        sums = old_squares, change_squares, sum_of_squares(flat), change_l1, flat.sum()
        group, first = members[0]
        self._sums[spread(first)] += [(x, group, column, 1) for column, x in enumerate(sums, 1)]

    def record_gradients(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        for (group, param), grad in zip(members, grads, strict=True):
            grad = local(grad, like=param)
            if grad.is_sparse:
                grad = grad.coalesce().values()
            usable = grad.is_contiguous() and grad.dtype == device_and_dtype(grad)[1]
            flat = grad.view(-1) if usable else self.snapshot([grad]).flat
            self._sums[spread(param)].append((sum_of_squares(flat), group, 0, 1))

    def _key(self, member: Member) -> object:
        return member.group, device_and_dtype(member.param), spread(member.param)
