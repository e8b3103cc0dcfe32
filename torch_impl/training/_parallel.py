"""Puts a model on a mesh with DDP, FSDP2 and tensor parallelism."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._mesh import axis_sizes, data_rank
from twinspec.training import DATA_AXES, check_supported


def parallelize(
    model: VisionLanguageModel, mesh: DeviceMesh | None, **ddp_options: Any
) -> VisionLanguageModel:
    """Distribute a model over a mesh. Every rank must have built the same weights.

    `replicate` alone gives DDP. With `shard` or `tensor` it is FSDP2, which then also replicates.
    Build the optimizer afterwards.

    Args:
        model: The model. Its `mesh_axes`, `shard_units` and `split_tensors` say how to shard it.
        mesh: The mesh from `Parallelism`. With None or one rank, the model is returned unchanged.
        **ddp_options: Passed to `DistributedDataParallel`, such as `find_unused_parameters=True`.
            FSDP2 does not use them.

    Returns:
        The model to use from now on. DDP's wrapper also has the model's own methods.

    Raises:
        ValueError: If the model does not support an axis whose degree is above 1, or if a BatchNorm
            in training mode would see only a shard of the batch.

    Examples:
        >>> from torch_impl.models import SlabVLM
        >>> from torch_impl.training import Parallelism, parallelize
        >>> model = SlabVLM(vocabulary=10)
        >>> parallelize(model, Parallelism().build_mesh()) is model  # on one process
        True

    References:
        Zhao et al., [PyTorch FSDP: Experiences on Scaling Fully Sharded Data
        Parallel](https://arxiv.org/abs/2304.11277), 2023
    """
    if mesh is None or mesh.size() == 1:
        return model
    sizes = axis_sizes(mesh)
    check_supported(model, sizes, model.mesh_axes)
    if data_rank(mesh)[1] > 1:
        _check_no_batch_norm(model)
    if sizes["replicate"] == mesh.size():
        wrapped: Any = _Replicated(model, process_group=mesh.get_group("replicate"), **ddp_options)
        return wrapped  # type: ignore[no-any-return]
    if sizes["tensor"] > 1:
        model.split_tensors(mesh["tensor"])
    data_mesh = mesh[DATA_AXES if sizes["replicate"] > 1 else "shard"]
    for unit in *model.shard_units(), model:
        fully_shard(unit, mesh=data_mesh)
    return model


def _check_no_batch_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and module.training:
            raise ValueError(
                f"{name} is a BatchNorm, which would see only one rank's shard of the batch; "
                "freeze its part, or use another norm"
            )


class _Replicated(DistributedDataParallel):
    """DDP that also shows the model's own methods."""

    def training_step(self, *args: Any, **options: Any) -> Any:
        """Run the model's own in place of its `forward`, which is the only method that DDP calls."""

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
