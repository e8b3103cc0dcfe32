"""Puts a model on a mesh. XLA derives every exchange from where the arrays lie."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_impl.training._base import VisionLanguageModel
from twinspec.training import check_axes, check_supported

ModelT = TypeVar("ModelT", bound=VisionLanguageModel)


def parallelize(model: ModelT, mesh: Mesh | None) -> ModelT:
    """Move the model's arrays into their shards. Every process must have built the same weights."""
    if mesh is not None:
        nnx.update(model, jax.device_put(nnx.state(model), shardings(model, mesh)))
    return model


def shardings(model: VisionLanguageModel, mesh: Mesh) -> Any:
    """`shard` divides a parameter's first free axis that it fits. Where none does, it is copied."""
    check_axes(mesh.axis_names)
    check_supported(model, mesh.shape, model.mesh_axes)
    split = model.split_tensors(mesh.shape["tensor"]) if mesh.shape["tensor"] > 1 else {}

    def placed(path: tuple[Any, ...], variable: Any) -> Any:
        shape = variable.shape if isinstance(variable, nnx.Param) else ()
        spec: list[str | None] = [None] * len(shape)
        axis = split.get(dotted(path))
        if axis is not None and shape[axis] % mesh.shape["tensor"] == 0:
            spec[axis] = "tensor"
        fitting = [
            n for n, size in enumerate(shape) if spec[n] is None and size % mesh.shape["shard"] == 0
        ]
        for axis in fitting[:1]:
            spec[axis] = "shard"
        return jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec(*spec)), variable)

    return nnx.map_state(placed, nnx.state(model))


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))
