"""The device mesh, and the exchanges over its axes."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Shaped
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from twinspec.training import AXES, DATA_AXES, Degrees, check_axes


class Parallelism(Degrees):
    """The degrees `replicate`, `shard`, `context`, `tensor` and `pipeline`, each 1 by default."""

    def build_mesh(self, device_type: str | None = None) -> DeviceMesh | None:
        """Call it after `init_process_group`. Without that, the one process needs no mesh: None.

        Args:
            device_type: By default "cuda" where the process group has NCCL, and else "cpu".
        """
        shape = self.shape(world()[1])
        if not dist.is_initialized():
            return None
        device_type = device_type or ("cuda" if "nccl" in dist.get_backend_config() else "cpu")
        return init_device_mesh(device_type, shape, mesh_dim_names=AXES)


def data_rank(mesh: DeviceMesh | None) -> tuple[int, int]:
    """Which share of a batch this process takes, and of how many: a loader's `rank` and `ranks`."""
    if mesh is None:
        return world()
    sizes = degrees(mesh)
    outer, inner = map(mesh.get_local_rank, DATA_AXES)
    return outer * sizes["shard"] + inner, sizes["replicate"] * sizes["shard"]


def broadcast_batch(batch: Any, mesh: DeviceMesh | None) -> Any:
    """The batch of the first rank among those that differ only on the context and tensor axes.

    It may be anything that pickles; its tensors arrive on the mesh's device. The other ranks' own
    batches are not looked at, and may be None.
    """
    if mesh is None:
        return batch
    sizes = degrees(mesh)
    first = not any(map(mesh.get_local_rank, ("context", "tensor")))
    groups = [mesh.get_group(axis) for axis in ("context", "tensor") if sizes[axis] > 1]
    if not groups:
        return batch
    tensors: list[Tensor] = []
    skeleton = _from_first(lambda: _Packer.pack(batch, tensors) if first else None, groups)
    waiting = iter(tensors)

    def receive(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=mesh.device_type)
        if first:
            tensor.copy_(next(waiting).detach())
        for group in groups if tensor.numel() else ():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=0)
        return tensor

    return _Unpacker(skeleton, receive).load()


def world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def degrees(mesh: DeviceMesh) -> dict[str, int]:
    check_axes(mesh.mesh_dim_names)
    return dict(zip(AXES, mesh.shape, strict=True))


def gather_over_data(
    own: Shaped[Tensor, "n"], mesh: DeviceMesh | None
) -> Shaped[Tensor, "ranks n"]:
    """Each data-parallel rank's vector."""
    if data_rank(mesh)[1] == 1:
        return own[None]
    groups = [None] if mesh is None else list(map(mesh.get_group, reversed(DATA_AXES)))
    rows = own[None].to("cuda" if "nccl" in dist.get_backend_config(groups[0]) else "cpu")
    for group in groups:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, rows, group)
        rows = torch.cat(parts)
    return rows


def on_first(function: Callable[[], Any]) -> Any:
    """Call it on the first rank once all have arrived, and return or raise the same on all."""
    rank, ranks = world()
    if ranks == 1:
        return function()
    dist.barrier()
    return _from_first(lambda: None if rank else function(), [None])


def _from_first(function: Callable[[], Any], groups: Sequence[Any]) -> Any:
    """An error travels like a result, since a rank that raised alone would leave the others waiting."""
    try:
        outcome = [function(), None]
    except Exception as error:
        outcome = [None, error]
    for group in groups:
        dist.broadcast_object_list(outcome, group=group, group_src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


class _Packer(pickle.Pickler):
    """Pickles all but the tensors, which the process group sends faster as they are."""

    tensors: list[Tensor]

    @classmethod
    def pack(cls, batch: Any, tensors: list[Tensor]) -> bytes:
        packer = cls(buffer := io.BytesIO())
        packer.tensors = tensors
        try:
            packer.dump(batch)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise TypeError(f"the batch cannot be sent to the other ranks: {error}") from None
        return buffer.getvalue()

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, Tensor) or item.layout != torch.strided:
            return None
        self.tensors.append(item)
        return tuple(item.shape), item.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, receive: Callable[..., Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._receive = receive

    def persistent_load(self, description: Any) -> Tensor:
        return self._receive(*description)
