"""A step's six sums on a CPU, through one buffer the size of the largest tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl._sums import sum_of_squares
from torch_impl.optim._meter import Member, Meter, kind_of
from torch_impl.optim._shards import local, spread


class _Held(NamedTuple):
    flat: Float[Tensor, "elements"]
    parts: list[Tensor]  # views of `flat`, in the shapes of a bundle


class BufferMeter(Meter):
    """A bundle is from one group, and is summed as one tensor. That spares small ones most calls."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__(params)
        self._buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def hold(self, tensors: Sequence[Tensor]) -> _Held:
        bundle = list(map(local, tensors))
        kind = kind_of(bundle[0])
        sizes = [tensor.numel() for tensor in bundle]
        if kind not in self._buffers:
            self._buffers[kind] = bundle[0].new_empty(self._size, dtype=kind[1])
        flat = self._buffers[kind][: sum(sizes)]
        parts = zip(flat.split_with_sizes(sizes), bundle, strict=True)
        return _Held(flat, [part.view_as(tensor).copy_(tensor) for part, tensor in parts])

    def record_weights(self, members: Sequence[Member], before: _Held) -> None:
        flat = before.flat
        pairs = list(zip(before.parts, (local(param) for _, param in members), strict=True))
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
        group, first = members[0]
        self._sums[spread(first)] += [(x, group, column, 1) for column, x in enumerate(sums, 1)]

    def record_gradients(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        for (group, param), grad in zip(members, grads, strict=True):
            grad = local(grad, like=param)
            if grad.is_sparse:
                grad = grad.coalesce().values()
            usable = grad.is_contiguous() and grad.dtype == kind_of(grad)[1]
            flat = grad.view(-1) if usable else self.hold([grad]).flat
            self._sums[spread(param)].append((sum_of_squares(flat), group, 0, 1))

    def _key(self, member: Member) -> object:
        return member.group, kind_of(member.param), spread(member.param)
