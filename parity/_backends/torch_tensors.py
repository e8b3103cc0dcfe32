"""Builds tensors from NumPy arrays, with the memory layouts that a real program might have."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity._core.arrays import BFLOAT16, Array, is_float8
from parity._core.inputs import Sparsity

_PLAIN = (Tensor, torch.nn.Parameter)


def to_torch(array: Array) -> Tensor:
    """A contiguous tensor that shares the array's memory where it can."""
    array = np.require(array, requirements=("C", "W"))
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if is_float8(array.dtype):
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def storage_address(tensor: Tensor) -> int:
    """The address of a plain tensor's storage. It is 0 for any other kind, which is left alone."""
    if type(tensor) not in _PLAIN:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor has none, nor have autograd's symbolic zeros
        return 0


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (tuple, list):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def sharded_like(like: Any, tensor: Tensor) -> Tensor:
    """Shard `tensor` like `like`, if that is a DTensor. Every rank must pass the same tensor."""
    if not hasattr(like, "placements"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The same values with these strides, or `tensor` itself if overlapping elements would differ."""
    if not tensor.numel():
        return tensor
    offsets = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for size, stride in zip(tensor.shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size, device=tensor.device)
    # The gaps hold a conspicuous value, so that code which reads them gives a wrong result.
    memory = tensor.new_full((int(offsets.max()) + 1,), 77 if tensor.is_floating_point() else 0)
    memory[offsets] = tensor
    strided = memory.as_strided(tensor.shape, strides).detach()
    return strided if ((strided == tensor) | tensor.isnan()).all() else tensor


def sparse_like(tensor: Tensor, sparsity: Sparsity) -> Tensor:
    """A differentiable sparse form of a dense tensor, with the caller's layout and stored elements."""
    given = sparsity.tensor.detach()
    indices = given.to_sparse().coalesce().indices().to(tensor.device)
    sparse = torch.sparse_coo_tensor(
        indices, tensor[tuple(indices)], tensor.shape, check_invariants=False
    ).coalesce()
    blocks = (
        given.values().shape[1:3] if given.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    )
    return sparse.to_sparse(layout=given.layout, blocksize=blocks)


def non_contiguous(tensor: Tensor, *, transposed: bool) -> Tensor:
    """The same values with a gap after each, as in the gradient of a slice or a concatenation."""
    axes = list(range(tensor.ndim))[:: -1 if transposed else 1]
    pairs = torch.stack([tensor.permute(axes), torch.full_like(tensor.permute(axes), 77)], -1)
    return pairs.contiguous()[..., 0].permute(axes)


def writable(leaf: Tensor) -> Tensor:
    """An alias of a leaf tensor, with the same strides, that a function may modify in place."""
    apply: Any = _Writable.apply
    alias: Tensor = apply(leaf)
    return alias


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return upstream[0].to_dense()  # a view that led to the leaf would reject a sparse one
