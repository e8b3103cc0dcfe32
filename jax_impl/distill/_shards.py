"""Divides the loss over a mesh: the positions along some axes, and the vocabulary along others.

The vocabulary is divided as by Shoeybi et al. (2019): only a few numbers for each position, and the
gradient of the hidden states, pass between the devices that share it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from twinspec.distill import BucketLossOutput, LossSettings, MarkovBias

Axes = tuple[str, ...]
AxisNames = str | Sequence[str] | None


class Division(NamedTuple):
    """The mesh axes that divide each axis of the batch, and the vocabulary. By default there are none."""

    mesh: AbstractMesh | None = None
    batch: tuple[Axes, ...] = ()
    vocabulary: Axes = ()

    @property
    def batch_axes(self) -> Axes:
        return tuple(name for names in self.batch for name in names)


def division_of(
    arrays: dict[str, Any], batch_axes: AxisNames, vocabulary_axes: AxisNames
) -> Division:
    """An explicit mesh shows in the arrays' types. On an automatic one the axes must be named."""
    hidden, head = (jax.typeof(arrays[name]) for name in ("hidden", "head"))
    meshes = [x.sharding.mesh for x in (hidden, head, *map(jax.typeof, jax.tree.leaves(arrays)))]
    mesh = next((m for m in (*meshes, jax.sharding.get_abstract_mesh()) if not m.empty), None)
    if mesh is not None and mesh.manual_axes and (batch_axes or vocabulary_axes):
        raise ValueError(
            "batch_axes or vocabulary_axes is given inside shard_map, where each call scores its own "
            "share; leave them out, or call bucket_loss outside"
        )
    if mesh is None or mesh.manual_axes:
        return Division()
    if unknown := sorted({*_names(batch_axes), *_names(vocabulary_axes)} - set(mesh.axis_names)):
        raise ValueError(
            f"the mesh has no axis {unknown[0]!r}; its axes are {list(mesh.axis_names)}"
        )

    def dividing(named: AxisNames, array: Any, axis: int, taken: Axes = ()) -> Axes:
        spec = (*array.sharding.spec, *[None] * array.ndim)[axis]
        names = dict.fromkeys((*_names(spec), *_names(named)))
        axes = tuple(name for name in names if name not in taken and mesh.shape[name] > 1)
        return axes if array.shape[axis] % math.prod(mesh.shape[x] for x in axes) == 0 else ()

    vocabulary, batch = dividing(vocabulary_axes, head, 0), list[Axes]()
    for axis in range(hidden.ndim - 1):
        taken = (*vocabulary, *Division(mesh, tuple(batch)).batch_axes)
        batch.append(dividing(None if axis else batch_axes, hidden, axis, taken))
    is_needed = vocabulary or any(batch) or mesh.explicit_axes
    return Division(mesh, tuple(batch), vocabulary) if is_needed else Division()


def on_shards(
    loss: Callable[[dict[str, Any]], Any],
    arrays: dict[str, Any],
    division: Division,
    settings: LossSettings,
) -> Any:
    """`loss` takes a device's arrays. It returns its output, its faults, and whether there is any."""
    mesh = division.mesh
    if mesh is None:
        return loss(arrays)
    rows, tokens = P(*(names or None for names in division.batch)), P(division.vocabulary or None)
    specs: dict[str, Any] = dict.fromkeys(arrays, rows) | {"head": tokens, "bias": tokens}
    specs |= {"markov": MarkovBias(P(), tokens, rows), "normalizer": P(), "scheduled": P()}
    specs = {name: None if arrays[name] is None else spec for name, spec in specs.items()}

    def placed(spec: P, array: Array) -> Array:
        parts = (tuple(x for x in _names(names) if x in mesh.explicit_axes) for names in spec)
        return jax.reshard(array, NamedSharding(mesh, P(*(names or None for names in parts))))  # type: ignore[no-any-return]

    outputs = BucketLossOutput(rows if settings.reduction == "none" else P(), rows, P())
    with jax.sharding.use_abstract_mesh(mesh):
        weights = jnp.broadcast_to(arrays["weights"], arrays["hidden"].shape[:-1])
        arrays = arrays | {"weights": weights}
        if mesh.explicit_axes:
            arrays = jax.tree.map(
                lambda spec, x: jax.tree.map(lambda y: placed(spec, y), x), specs, arrays
            )
        divided = jax.shard_map(loss, mesh=mesh, in_specs=(specs,), out_specs=(outputs, rows, P()))
        return divided(arrays)


def across(collective: Callable[..., Any], value: Any, axes: Axes) -> Any:
    """JAX refuses a collective over no axis."""
    return collective(value, axes) if axes else value


def own_ids(ids: Int[Array, "..."], axes: Axes, size: int) -> Int[Array, "..."]:
    """Indices into this device's `size` tokens. Another device's becomes `size`, which is dropped."""
    local = ids - jax.lax.axis_index(axes) * size
    return jnp.where((local >= 0) & (local < size), local, size)


def _names(axes: Any) -> Axes:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
