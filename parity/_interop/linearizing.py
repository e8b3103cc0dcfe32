"""Runs a JAX function on a list of leaves, and keeps the way back through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.ad import Zero


class FlatFunction(NamedTuple):
    """`structure` is that of `(args, kwargs)`."""

    fn: Callable[..., Any]
    structure: Any

    def __call__(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = self.structure.unflatten(leaves)
        return self.fn(*args, **kwargs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pullback:
    """From cotangents to gradients.

    Attributes:
        live: The result's leaves that depend on a varied argument, by index.
        types: Those of their cotangents.
    """

    vjp: Any
    live: tuple[int, ...] = field(metadata={"static": True})
    types: tuple[Any, ...] = field(metadata={"static": True})

    def __call__(self, cotangents: Sequence[jax.Array | None]) -> tuple[jax.Array, ...]:
        """An unused result gets a symbolic zero. A real one would cost time, and let NaN through."""
        pairs = zip(cotangents, self.types, strict=True)
        return tuple(self.vjp([Zero(kind) if x is None else x for x, kind in pairs]))


def linearize(
    function: FlatFunction, varied: tuple[int, ...], leaves: Sequence[Any]
) -> tuple[Any, Pullback | None]:
    if not varied:
        return function(leaves), None
    live: list[int] = []

    def of_varied(*values: jax.Array) -> tuple[list[jax.Array], Any]:
        result = function(replaced(leaves, varied, values))
        found = jax.tree.leaves(result)
        live.extend(i for i, x in enumerate(found) if type(x) is type(values[0]) and is_inexact(x))
        return [found[index] for index in live], result

    primals, vjp, result = jax.vjp(of_varied, *(leaves[index] for index in varied), has_aux=True)
    types = tuple(jax.typeof(primal).to_tangent_aval() for primal in primals)
    return result, Pullback(vjp, tuple(live), types)


class Compiled:
    """`linearize` and its pullback under `jit`, which spares each call a trace."""

    def __init__(self) -> None:
        # Through partials, so that JAX's caches end with this object.
        self._linearize = jax.jit(partial(_new_arrays), static_argnums=(0, 1))
        self.pull = jax.jit(partial(Pullback.__call__))

    def linearize(
        self, function: FlatFunction, varied: tuple[int, ...], leaves: Sequence[Any]
    ) -> tuple[Any, Pullback | None]:
        new, layout = self._linearize(function, varied, leaves)
        arrays = [*leaves, *new]
        result, pullback = layout.structure.unflatten([arrays[index] for index in layout.indices])
        return result, pullback


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    structure: Any
    indices: tuple[int, ...]


def _new_arrays(
    function: FlatFunction, varied: tuple[int, ...], leaves: Sequence[Any]
) -> tuple[list[Any], _Layout]:
    """XLA would copy an argument that is returned, and any array that is returned twice."""
    found, structure = jax.tree.flatten(linearize(function, varied, leaves))
    arrays = {id(array): array for array in (*leaves, *found)}
    index_of = {key: index for index, key in enumerate(arrays)}
    layout = _Layout(structure, tuple(index_of[id(array)] for array in found))
    return list(arrays.values())[len(leaves) :], layout


def replaced(items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    result = list(items)
    for index, value in zip(indices, values, strict=True):
        result[index] = value
    return result


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))
