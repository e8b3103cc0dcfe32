"""Runs a JAX function on a list of leaves, and keeps its pullback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.ad import Zero


class FlatFunction(NamedTuple):
    """A function that takes the leaves of `(args, kwargs)`, whose pytree structure is `structure`."""

    fn: Callable[..., Any]
    structure: Any

    def __call__(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = self.structure.unflatten(leaves)
        return self.fn(*args, **kwargs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pullback:
    """Maps cotangents to gradients.

    Attributes:
        live: The indices of the result's leaves that depend on a differentiated argument.
        types: The abstract values of their cotangents.
    """

    vjp: Any
    live: tuple[int, ...] = field(metadata={"static": True})
    types: tuple[Any, ...] = field(metadata={"static": True})

    def __call__(self, cotangents: Sequence[jax.Array | None]) -> tuple[jax.Array, ...]:
        """Pass symbolic zeros for unused results. Real zeros would cost time and propagate NaN."""
        pairs = zip(cotangents, self.types, strict=True)
        return tuple(self.vjp([Zero(kind) if x is None else x for x, kind in pairs]))


def linearize(
    function: FlatFunction, argnums: tuple[int, ...], leaves: Sequence[Any]
) -> tuple[Any, Pullback | None]:
    if not argnums:
        return function(leaves), None
    live: list[int] = []

    def of_argnums(*values: jax.Array) -> tuple[list[jax.Array], Any]:
        result = function(replaced(leaves, argnums, values))
        found = jax.tree.leaves(result)
        live.extend(i for i, x in enumerate(found) if type(x) is type(values[0]) and is_inexact(x))
        return [found[index] for index in live], result

    primals, vjp, result = jax.vjp(of_argnums, *(leaves[index] for index in argnums), has_aux=True)
    types = tuple(jax.typeof(primal).to_tangent_aval() for primal in primals)
    return result, Pullback(vjp, tuple(live), types)


class Compiled:
    """Runs `linearize` and its pullback under `jit`, so that a call does not trace them again."""

    def __init__(self) -> None:
        # The partials are new objects, so JAX's caches for them are freed with this one.
        self._linearize = jax.jit(partial(_new_arrays), static_argnums=(0, 1))
        self.pull = jax.jit(partial(Pullback.__call__))

    def linearize(
        self, function: FlatFunction, argnums: tuple[int, ...], leaves: Sequence[Any]
    ) -> tuple[Any, Pullback | None]:
        new, layout = self._linearize(function, argnums, leaves)
        arrays = [*leaves, *new]
        result, pullback = layout.structure.unflatten([arrays[index] for index in layout.indices])
        return result, pullback


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    structure: Any
    indices: tuple[int, ...]


def _new_arrays(
    function: FlatFunction, argnums: tuple[int, ...], leaves: Sequence[Any]
) -> tuple[list[Any], _Layout]:
    """Linearize, and return each new array once. XLA would copy a returned argument or a duplicate."""
    found, structure = jax.tree.flatten(linearize(function, argnums, leaves))
    arrays = {id(array): array for array in (*leaves, *found)}
    index_of = {key: index for index, key in enumerate(arrays)}
    layout = _Layout(structure, tuple(index_of[id(array)] for array in found))
    return list(arrays.values())[len(leaves) :], layout


@jax.tree_util.register_static
@dataclass(frozen=True)
class _StaticValue:
    value: bool | int | str
    kind: type  # since True equals 1


def with_static_values(tree: Any) -> Any:
    """Wrap the booleans, integers and strings in a pytree, so that `jit` treats them as static."""
    return jax.tree.map(lambda x: _StaticValue(x, type(x)) if isinstance(x, int | str) else x, tree)


def jit_with_static_values(fn: Callable[..., Any]) -> Callable[..., Any]:
    def is_static(node: Any) -> bool:
        return isinstance(node, _StaticValue)

    def unwrapping(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: x.value if is_static(x) else x, (args, kwargs), is_leaf=is_static
        )
        return fn(*args, **kwargs)

    return jax.jit(unwrapping)


def if_reproduced(outputs: Sequence[Any], expected: Sequence[Any], derivatives: Any) -> Any:
    """Return a recomputation's `derivatives` if its `outputs` match the first run's, `expected`.

    Otherwise raise or, where `vmap` hides the values, return NaN.
    """
    is_same = jnp.array(True)
    for now, before in jax.lax.stop_gradient(list(zip(outputs, expected, strict=False))):
        if before is not None and is_inexact(before):
            error, size = (
                jnp.nan_to_num(abs(x), posinf=0).max(initial=0) for x in (now - before, before)
            )
            is_same &= error <= size * float(jnp.finfo(before.dtype).eps) ** 0.5
    if isinstance(is_same, jax.core.Tracer):
        return jax.tree.map(lambda x: x * jnp.where(is_same, 1, jnp.nan), derivatives)
    if not is_same:
        raise RuntimeError(
            "this derivative had to run the JAX function again, and got other results. It must "
            "depend on its arguments alone, so pass it its random keys and whatever else changes"
        )
    return derivatives


def replaced(items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    result = list(items)
    for index, value in zip(indices, values, strict=True):
        result[index] = value
    return result


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))
