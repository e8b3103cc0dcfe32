"""The device mesh, and the collectives between its ranks."""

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
    """The degree of each kind of parallelism. The degrees must multiply to the number of devices.

    Args:
        replicate: The number of copies of the model, each with its own shard of the batch.
        shard: The number of shards of the batch whose devices also shard one copy of the model.
        context: The number of shards of a sequence.
        tensor: The number of shards of each matrix product.
        pipeline: The number of stages of the model.

    Examples:
        >>> from torch_impl.training import Parallelism
        >>> Parallelism(shard=4, tensor=2).shape(8)
        (1, 1, 4, 1, 2)
        >>> print(Parallelism().build_mesh())  # without a process group
        None
    """

    def build_mesh(self, device_type: str | None = None) -> DeviceMesh | None:
        """Build the mesh. With several processes, call `init_process_group` first.

        Args:
            device_type: By default it is "cuda" if the process group has NCCL, and otherwise "cpu".

        Returns:
            A mesh with the axes "pipeline", "replicate", "shard", "context" and "tensor", or None
            if there is no process group.

        Raises:
            ValueError: If the degrees do not multiply to the world size.
        """
        shape = self.shape(rank_and_world_size()[1])
        if not dist.is_initialized():
            return None
        device_type = device_type or ("cuda" if "nccl" in dist.get_backend_config() else "cpu")
        return init_device_mesh(device_type, shape, mesh_dim_names=AXES)


def data_rank(mesh: DeviceMesh | None) -> tuple[int, int]:
    """Find which shard of each batch this process loads.

    Args:
        mesh: The mesh from `Parallelism`. Without one, all processes count as data-parallel.

    Returns:
        The index of its shard and the number of shards: a `SeededLoader`'s `rank` and `ranks`.

    Examples:
        >>> from torch_impl.training import data_rank
        >>> data_rank(None)
        (0, 1)
    """
    if mesh is None:
        return rank_and_world_size()
    sizes = axis_sizes(mesh)
    outer, inner = map(mesh.get_local_rank, DATA_AXES)
    return outer * sizes["shard"] + inner, sizes["replicate"] * sizes["shard"]


def broadcast_batch(batch: Any, mesh: DeviceMesh | None) -> Any:
    """Give one batch to all ranks that work on the same shard of the data.

    Among the ranks that differ only on the context and tensor axes,
    the first sends its batch to the others. `Learner` calls it for you.

    Args:
        batch: Anything that pickles. On the receiving ranks it is ignored, and may be None.
        mesh: The mesh from `Parallelism`, or None.

    Returns:
        The sender's batch, with its tensors on the mesh's device. Where there is nothing to
        send, it is `batch` itself.

    Examples:
        >>> from torch_impl.training import Parallelism, broadcast_batch
        >>> mesh = Parallelism().build_mesh()
        >>> broadcast_batch({"name": "a"}, mesh)
        {'name': 'a'}
    """
    if mesh is None:
        return batch
    sizes = axis_sizes(mesh)
    is_source = not any(map(mesh.get_local_rank, ("context", "tensor")))
    groups = [mesh.get_group(axis) for axis in ("context", "tensor") if sizes[axis] > 1]
    if not groups:
        return batch
    tensors: list[Tensor] = []
    pickled = _broadcast_result(lambda: _Packer.pack(batch, tensors) if is_source else None, groups)
    pending = iter(tensors)

    def receive(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=mesh.device_type)
        if is_source:
            tensor.copy_(next(pending).detach())
        for group in groups if tensor.numel() else ():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=0)
        return tensor

    return _Unpacker(pickled, receive).load()


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    check_axes(mesh.mesh_dim_names)
    return dict(zip(AXES, mesh.shape, strict=True))


def gather_over_data(
    local: Shaped[Tensor, "n"], mesh: DeviceMesh | None
) -> Shaped[Tensor, "ranks n"]:
    """All-gather a vector over the data-parallel ranks."""
    if data_rank(mesh)[1] == 1:
        return local[None]
    groups = [None] if mesh is None else list(map(mesh.get_group, reversed(DATA_AXES)))
    rows = local[None].to("cuda" if "nccl" in dist.get_backend_config(groups[0]) else "cpu")
    for group in groups:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, rows, group)
        rows = torch.cat(parts)
    return rows


def on_rank_zero(function: Callable[[], Any]) -> Any:
    """Call it on rank 0 after a barrier, and return or raise the same on every rank."""
    rank, ranks = rank_and_world_size()
    if ranks == 1:
        return function()
    dist.barrier()
    return _broadcast_result(lambda: None if rank else function(), [None])


def _broadcast_result(function: Callable[[], Any], groups: Sequence[Any]) -> Any:
    """Errors are broadcast too, since a rank that raised alone would leave the others waiting."""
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
    def __init__(self, pickled: bytes, receive: Callable[..., Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._receive = receive

    def persistent_load(self, description: Any) -> Tensor:
        return self._receive(*description)
