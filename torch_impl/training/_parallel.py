"""Puts a model on a mesh with DDP, FSDP2 and tensor parallelism."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_impl.training._base import Steps, VisionLanguageModel
from torch_impl.training._mesh import degrees
from twinspec.training import DATA_AXES, check_supported


def parallelize(model: VisionLanguageModel, mesh: DeviceMesh | None) -> VisionLanguageModel:
    """Use the result in place of the model. Every rank must have built the same weights.

    `replicate` alone gives DDP. With `shard` or `tensor` it is FSDP2, which then also replicates.
    """
    if mesh is None or mesh.size() == 1:
        return model
    sizes = degrees(mesh)
    check_supported(model, sizes, model.mesh_axes)
    if sizes["replicate"] == mesh.size():
        wrapped: Any = _Replicated(model, process_group=mesh.get_group("replicate"))
        return wrapped  # type: ignore[no-any-return]
    if sizes["tensor"] > 1:
        model.split_tensors(mesh["tensor"])
    data = mesh[DATA_AXES if sizes["replicate"] > 1 else "shard"]
    for unit in *model.shard_units(), model:
        fully_shard(unit, mesh=data)
    return model


class _Replicated(DistributedDataParallel, Steps):
    """DDP that also shows the model's own methods."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
