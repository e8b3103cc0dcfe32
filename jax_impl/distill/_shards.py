"""Describes how positions and vocabulary are sharded over a mesh, and what the devices exchange.

The vocabulary is sharded as in Megatron-LM (Shoeybi et al., 2019): its devices exchange only a few
numbers for each position, and the gradient of the hidden states.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jaxtyping import Array, Int

from jax_impl.distill._targets import Targets

Axes = tuple[str, ...]


class Layout(NamedTuple):
    """How a call is sharded. By default it is not.

    Attributes:
        batch: For each axis of the batch, the mesh axes that shard it.
        vocabulary: The mesh axes that shard the vocabulary.
        mesh: The mesh that has those axes.
    """

    batch: tuple[Axes, ...] = ()
    vocabulary: Axes = ()
    mesh: AbstractMesh | None = None

    @property
    def batch_axes(self) -> Axes:
        return tuple(name for names in self.batch for name in names)


def local_targets(targets: Targets, shard: Axes, width: int) -> Targets:
    """Renumbers the ids and labels within this device's shard, and disables those of other devices."""
    if not shard:
        return targets

    def renumber(ids: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        local = ids - jax.lax.axis_index(shard) * width
        return jnp.where((local >= 0) & (local < width), local, width)  # Scatters drop `width`.

    return targets._replace(ids=renumber(targets.ids), label=renumber(targets.label))


def all_sum(value: Any, axes: Axes) -> Any:
    """Sums a pytree over the devices."""
    return all_reduce(value, axes, jax.lax.psum)


def all_reduce(value: Any, axes: Axes, op: Callable[..., Any]) -> Any:
    """Applies a collective. Unlike JAX's own, it accepts an empty tuple of axes."""
    return op(value, axes) if axes else value


def vocabulary_size(width: int, shard: Axes) -> int:
    """Returns the number of tokens on all devices together, given this device's `width`."""
    return width * jax.lax.axis_size(shard) if shard else width


def with_same_varying_axes(tree: Any) -> Any:
    """Makes all leaves vary over the same mesh axes, as a custom derivative in `shard_map` requires.

    Adding a varying 0 also makes autodiff sum a replicated head's gradient over those axes.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(leaf, jnp.int8, shape=()) for leaf in jax.tree.leaves(tree))
    return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), tree)
