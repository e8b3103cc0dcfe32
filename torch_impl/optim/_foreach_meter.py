"""A step's six sums on an accelerator, where each operation is a kernel launch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_impl.optim._meter import Member, Meter, device_and_dtype
from torch_impl.optim._shards import local, spread

# A bucket holds up to 1 / _BUCKETS of all elements, or the largest tensor if that is more.
_BUCKETS = 8


class ForeachMeter(Meter):
    """Takes each tensor's norms with torch's foreach operators, for many groups at once."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__(params)
        self._size = max(self._size, sum(local(param).numel() for param in params) // _BUCKETS)

    def buckets(self, members: Sequence[Member]) -> Iterator[list[Member]]:
        alike: dict[object, list[Member]] = {}
        for member in members:
            alike.setdefault((member.param.dtype, self._key(member)), []).append(member)
        for run in alike.values():
            yield from super().buckets(run)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        own = [local(tensor) for tensor in tensors]
        copies = [torch.empty_like(tensor, dtype=device_and_dtype(tensor)[1]) for tensor in own]
        torch._foreach_copy_(copies, own)
        return copies

    def record_gradients(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        own = [local(grad, like=param) for (_, param), grad in zip(members, grads, strict=True)]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in own]
        if dense:
            self._record(members, 0, dense, 2)

    def record_weights(self, members: Sequence[Member], before: list[Tensor]) -> None:
        after = [local(param) for _, param in members]
        self._record(members, 1, before, 2)
        torch._foreach_sub_(
            before, after if after[0].dtype == before[0].dtype else self.snapshot(after)
        )
        for column, tensors, order in (2, before, 2), (3, after, 2), (4, before, 1), (5, after, 1):
            self._record(members, column, tensors, order)

    def _key(self, member: Member) -> object:
        return device_and_dtype(member.param), spread(member.param)

    def _record(
        self, members: Sequence[Member], column: int, tensors: list[Tensor], order: int
    ) -> None:
        norms = torch._foreach_norm(tensors, order, dtype=device_and_dtype(tensors[0])[1])
        for (group, param), norm in zip(members, norms, strict=True):
            self._sums[spread(param)].append((norm, group, column, order))
