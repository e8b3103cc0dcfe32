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


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Box:
    value: bool | int | str
    kind: type  # since True equals 1


def boxed(tree: Any) -> Any:
    """With its flags, integers and strings out of `jit`'s reach."""
    return jax.tree.map(lambda x: _Box(x, type(x)) if isinstance(x, int | str) else x, tree)


def jit_with_boxes(fn: Callable[..., Any]) -> Callable[..., Any]:
    def is_box(node: Any) -> bool:
        return isinstance(node, _Box)

    def unboxing(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: x.value if is_box(x) else x, (args, kwargs), is_leaf=is_box
        )
        return fn(*args, **kwargs)

    return jax.jit(unboxing)


def if_repeated(outputs: Sequence[Any], earlier: Sequence[Any], derivatives: Any) -> Any:
    """A second run's `derivatives` hold only if its `outputs` are the first's.

    If not, it raises or, where `vmap` hides the values, gives NaN.
    """
    is_same = jnp.array(True)
    for now, before in jax.lax.stop_gradient(list(zip(outputs, earlier, strict=False))):
        if before is not None and is_inexact(before):
            gap, size = (
                jnp.nan_to_num(abs(x), posinf=0).max(initial=0) for x in (now - before, before)
            )
            is_same &= gap <= size * float(jnp.finfo(before.dtype).eps) ** 0.5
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
