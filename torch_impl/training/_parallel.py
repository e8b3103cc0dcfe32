"""Puts a model on a mesh with DDP, FSDP2 and tensor parallelism."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._mesh import data_rank, degrees
from twinspec.training import DATA_AXES, check_supported


def parallelize(
    model: VisionLanguageModel, mesh: DeviceMesh | None, **ddp_options: Any
) -> VisionLanguageModel:
    """Use the result in place of the model. Every rank must have built the same weights.

    `replicate` alone gives DDP. With `shard` or `tensor` it is FSDP2, which then also replicates.

    Args:
        ddp_options: For DDP alone, such as `find_unused_parameters=True`.
    """
    if mesh is None or mesh.size() == 1:
        return model
    sizes = degrees(mesh)
    check_supported(model, sizes, model.mesh_axes)
    for name, module in model.named_modules() if data_rank(mesh)[1] > 1 else ():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and module.training:
            raise ValueError(
                f"{name} is a BatchNorm, which would see only one rank's share of the batch; freeze its "
                "part, or use another norm"
            )
    if sizes["replicate"] == mesh.size():
        wrapped: Any = _Replicated(model, process_group=mesh.get_group("replicate"), **ddp_options)
        return wrapped  # type: ignore[no-any-return]
    if sizes["tensor"] > 1:
        model.split_tensors(mesh["tensor"])
    data = mesh[DATA_AXES if sizes["replicate"] > 1 else "shard"]
    for unit in *model.shard_units(), model:
        fully_shard(unit, mesh=data)
    return model


class _Replicated(DistributedDataParallel):
    """DDP that also shows the model's own methods."""

    def training_step(self, *args: Any, **options: Any) -> Any:
        """The model's own, in the place of its `forward`, which is all that DDP knows to call."""

        def redirected(*args: Any, **options: Any) -> Any:
            del self.module.forward
            return self.module.training_step(*args, **options)

        self.module.forward = redirected
        return self(*args, **options)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
