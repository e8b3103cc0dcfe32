"""Shards a model over a mesh. XLA derives every collective from the shardings."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_impl.training._base import VisionLanguageModel
from twinspec.training import check_axes, check_supported

ModelT = TypeVar("ModelT", bound=VisionLanguageModel)


def parallelize(model: ModelT, mesh: Mesh | None) -> ModelT:
    """Distribute a model over a mesh, in place. Every process must have built the same weights.

    `tensor` shards the axes that the model's `split_tensors` names. `shard` takes each parameter's
    first other axis that it divides. Whatever does not divide is replicated.

    Args:
        model: The model. Its `mesh_axes` and `split_tensors` say how to shard it.
        mesh: The mesh from `Parallelism`. With None, the model is returned unchanged.

    Returns:
        The same model.

    Raises:
        ValueError: If the model does not support an axis whose degree is above 1.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> from jax_impl.training import Parallelism, VisionLanguageModel, parallelize
        >>> parts = nnx.identity, nnx.Linear(2, 4, rngs=nnx.Rngs(0)), nnx.identity
        >>> mesh = Parallelism().build_mesh(jax.devices()[:1])
        >>> model = parallelize(VisionLanguageModel(*parts, frame_shape=(1, 2, 2)), mesh)
        >>> tuple(model.projector.kernel[...].sharding.spec)
        ('shard', None)
    """
    if mesh is not None:
        nnx.update(model, jax.device_put(nnx.state(model), shardings(model, mesh)))
    return model


def shardings(model: VisionLanguageModel, mesh: Mesh) -> Any:
    """Choose a sharding for each of the model's variables, as `parallelize` describes."""
    check_axes(mesh.axis_names)
    check_supported(model, mesh.shape, model.mesh_axes)
    tensor_axes = model.split_tensors(mesh.shape["tensor"]) if mesh.shape["tensor"] > 1 else {}

    def sharding(path: tuple[Any, ...], variable: Any) -> Any:
        shape = variable.shape if isinstance(variable, nnx.Param) else ()
        spec: list[str | None] = [None] * len(shape)
        axis = tensor_axes.get(dotted_name(path))
        if axis is not None and shape[axis] % mesh.shape["tensor"] == 0:
            spec[axis] = "tensor"
        divisible = [
            n for n, size in enumerate(shape) if spec[n] is None and size % mesh.shape["shard"] == 0
        ]
        if divisible:
            spec[divisible[0]] = "shard"
        return jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec(*spec)), variable)

    return nnx.map_state(sharding, nnx.state(model))


def dotted_name(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))
