"""Tensors from NumPy arrays, laid out in memory as a real program might have them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity._core.arrays import BFLOAT16, Array


def to_torch(array: Array) -> Tensor:
    """A contiguous tensor that shares the array's memory where it can."""
    array = np.require(array, requirements=("C", "W"))
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def sharded_like(like: Any, tensor: Tensor) -> Tensor:
    """This rank's part, if `like` is a DTensor. Every rank must hold the same whole."""
    if not hasattr(like, "placements"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The same values at these strides; or `tensor`, if elements that would overlap are unequal."""
    if not tensor.numel():
        return tensor
    offsets = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for size, stride in zip(tensor.shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size, device=tensor.device)
    # The gaps hold a number that shows in any result that reads it.
    memory = tensor.new_full((int(offsets.max()) + 1,), 77 if tensor.is_floating_point() else 0)
    memory[offsets] = tensor
    strided = memory.as_strided(tensor.shape, strides).detach()
    return strided if ((strided == tensor) | tensor.isnan()).all() else tensor


def scattered(tensor: Tensor, *, transposed: bool) -> Tensor:
    """The same values with a gap after each, as in the gradient of a slice or a concatenation."""
    axes = list(range(tensor.ndim))[:: -1 if transposed else 1]
    pairs = torch.stack([tensor.permute(axes), torch.full_like(tensor.permute(axes), 77)], -1)
    return pairs.contiguous()[..., 0].permute(axes)


def writable(leaf: Tensor) -> Tensor:
    """The same memory and strides, as a tensor that a function may change in place."""
    apply: Any = _Writable.apply
    alias: Tensor = apply(leaf)
    return alias


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return upstream[0]
