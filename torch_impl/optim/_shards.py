"""A rank's shard of a `DTensor`. A plain tensor is its own shard."""

from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

ShardGroups: TypeAlias = tuple["dist.ProcessGroup", ...]


def local(tensor: Any, like: Any = None) -> Tensor:
    """`like` is the parameter of a gradient, which may still be a partial sum."""
    if hasattr(tensor, "placements"):
        if like is not None and tensor.placements != like.placements:
            tensor = tensor.redistribute(placements=like.placements)
        tensor = tensor.to_local()
    own: Tensor = tensor
    return own


def reduce_gradient_(param: Any) -> None:
    """Redistributes a gradient that is still a partial sum to its parameter's placements."""
    if hasattr(param, "placements") and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)


def spread(tensor: Any) -> ShardGroups:
    """The process groups whose ranks hold different shards."""
    if not hasattr(tensor, "placements"):
        return ()
    placements = enumerate(tensor.placements)
    return tuple(
        tensor.device_mesh.get_group(axis)
        for axis, placement in placements
        if not placement.is_replicate()
    )
