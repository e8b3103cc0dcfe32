"""Turns a call on sharded arrays into one on each device's shards, and assembles the results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jax_impl.distill._shards import Axes, Layout
from twinspec.distill import BucketLossOutput, LossSettings, MarkovBias

AxisNames = str | Sequence[str] | None


def sharded_loss(
    local_loss: Callable[..., Any], arrays: dict[str, Any], settings: LossSettings, layout: Layout
) -> Any:
    """Runs `local_loss` on each device. It returns its output, its faults, and whether it has any."""

    def on_shard(arrays: dict[str, Any]) -> Any:
        return local_loss(**arrays, settings=settings, layout=layout)

    mesh = layout.mesh
    if mesh is None:
        return on_shard(arrays)
    by_batch, by_token = P(*(names or None for names in layout.batch)), P(layout.vocabulary or None)
    specs: dict[str, Any] = dict.fromkeys(arrays, by_batch) | {"head": by_token, "bias": by_token}
    specs |= {"markov": MarkovBias(P(), by_token, by_batch), "normalizer": P(), "scheduled": P()}
    specs = {name: None if arrays[name] is None else spec for name, spec in specs.items()}

    def reshard(spec: P, array: Array) -> Array:
        explicit = (tuple(x for x in _names(names) if x in mesh.explicit_axes) for names in spec)
        return jax.reshard(array, NamedSharding(mesh, P(*(names or None for names in explicit))))  # type: ignore[no-any-return]

    reduced = by_batch if settings.reduction == "none" else P()
    output = BucketLossOutput(reduced, by_batch, P(), reduced, reduced)
    with jax.sharding.use_abstract_mesh(mesh):
        weights = jnp.broadcast_to(arrays["weights"], arrays["hidden"].shape[:-1])
        arrays = arrays | {"weights": weights}
        if mesh.explicit_axes:
            arrays = jax.tree.map(
                lambda spec, x: jax.tree.map(lambda y: reshard(spec, y), x), specs, arrays
            )
        out_specs = output, by_batch, P()
        return jax.shard_map(on_shard, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(arrays)


def find_layout(
    arrays: dict[str, Any], batch_axes: AxisNames, vocabulary_axes: AxisNames
) -> Layout:
    """Reads explicit mesh axes from the arrays' types. Automatic ones must be named."""
    hidden, head = (jax.typeof(arrays[name]) for name in ("hidden", "head"))
    meshes = [x.sharding.mesh for x in (hidden, head, *map(jax.typeof, jax.tree.leaves(arrays)))]
    mesh = next((m for m in (*meshes, jax.sharding.get_abstract_mesh()) if not m.empty), None)
    if mesh is not None and mesh.manual_axes and (batch_axes or vocabulary_axes):
        raise ValueError(
            "batch_axes or vocabulary_axes is given inside shard_map, where each call scores its own "
            "shard; leave them out, or call bucket_loss outside"
        )
    if mesh is None or mesh.manual_axes:
        return Layout()
    if unknown := sorted({*_names(batch_axes), *_names(vocabulary_axes)} - set(mesh.axis_names)):
        raise ValueError(
            f"the mesh has no axis {unknown[0]!r}; its axes are {list(mesh.axis_names)}"
        )

    def sharding_axes(named: AxisNames, array: Any, axis: int, used: Axes = ()) -> Axes:
        spec = (*array.sharding.spec, *[None] * array.ndim)[axis]
        names = dict.fromkeys((*_names(spec), *_names(named)))
        axes = tuple(name for name in names if name not in used and mesh.shape[name] > 1)
        return axes if array.shape[axis] % math.prod(mesh.shape[x] for x in axes) == 0 else ()

    vocabulary, batch = sharding_axes(vocabulary_axes, head, 0), list[Axes]()
    for axis in range(hidden.ndim - 1):
        used = (*vocabulary, *Layout(tuple(batch)).batch_axes)
        batch.append(sharding_axes(None if axis else batch_axes, hidden, axis, used))
    needs_shard_map = vocabulary or any(batch) or mesh.explicit_axes
    return Layout(tuple(batch), vocabulary, mesh) if needs_shard_map else Layout()


def _names(axes: Any) -> Axes:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
