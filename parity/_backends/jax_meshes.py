"""What `shard_map` does between devices, as functions of one NumPy array for each device."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from parity._core.arrays import Array, view_of

REDUCTIONS = {"psum", "psum_invariant", "reduce_scatter"}
COLLECTIVES = REDUCTIONS | {"pmax", "pmin", "ppermute", "all_to_all", "axis_index"}
COLLECTIVES |= {"all_gather", "all_gather_invariant"}


class Devices(NamedTuple):
    """The mesh axes that a `shard_map` maps over. Its devices are numbered in row-major order."""

    names: tuple[Any, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, params: dict[str, Any]) -> "Devices":
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        axes = {name: size for name, size in params["mesh"].shape.items() if name in manual}
        return cls(tuple(axes), tuple(axes.values()))

    @property
    def total(self) -> int:
        return math.prod(self.sizes)

    def shards(self, spec: Any, shard_shape: tuple[int, ...], whole: Array) -> list[Array]:
        return [view_of(whole, block) for block in self._blocks(spec, shard_shape)]

    def joined(self, spec: Any, shape: tuple[int, ...], *shards: Array) -> list[Array]:
        whole = np.empty(shape, shards[0].dtype)
        for block, shard in zip(self._blocks(spec, shards[0].shape), shards, strict=True):
            whole[block] = shard
        return [whole]

    def collective(self, equation: Any, x64: bool, *shards: Array) -> list[Array]:
        """Takes and returns each device's array. JAX's `vmap` has a rule for every collective."""
        name, params = equation.primitive.name, equation.params

        def on_one_device(x: Any) -> Any:
            if name == "psum_invariant":
                return jax.lax.psum(x, params["axes"])
            if name == "all_gather_invariant":
                axis, tiled = params["all_gather_dimension"], params["tiled"]
                return jax.lax.all_gather(x, params["axis_name"], axis=axis, tiled=tiled)
            return jax.tree.leaves(equation.primitive.bind(*[x] * bool(shards), **params))[0]

        mapped: Any = on_one_device
        for axis in reversed(self.names):
            mapped = partial(jax.vmap, axis_name=axis)(mapped)
        stacked = np.stack(shards) if shards else np.zeros(self.total)
        with jax.enable_x64(x64), jax.set_mesh(None):
            result = np.asarray(mapped(stacked.reshape(*self.sizes, *stacked.shape[1:])))
        return [result[(*device, ...)] for device in np.ndindex(self.sizes)]

    def _blocks(self, spec: Any, shard_shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
        for device in np.ndindex(self.sizes):
            block = []
            for axes, length in zip(tuple(spec), shard_shape, strict=False):
                position = 0
                for name in axes if isinstance(axes, tuple) else [axes]:
                    if name in self.names:
                        at = self.names.index(name)
                        position = position * self.sizes[at] + device[at]
                block.append(slice(position * length, (position + 1) * length))
            yield tuple(block)
