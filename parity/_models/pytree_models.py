"""Wraps `(apply, params)` pairs and Equinox modules as functions of their arrays, by dotted name."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import GetAttrKey, keystr

from parity._models.interceptors import Interceptor
from parity._models.model import Call, InputAxis, Model, deterministic_dropout
from parity._models.names import join, parent_name


class PytreeModel(Model):
    """`apply(params, *args)`. Every floating array in `params` counts as a parameter."""

    framework = "jax"
    exposes_layers = marks_buffers = False

    def __init__(
        self, apply: Callable[..., Any], params: Any, call: Call, train: bool | None
    ) -> None:
        super().__init__(call, train)
        self._apply, self.concatenate = apply, jnp.concatenate
        keyed, self._structure = jax.tree.flatten_with_path(params)
        self._leaves = {to_dotted_name(path): leaf for path, leaf in keyed}
        if len(self._leaves) < len(keyed):
            raise ValueError("two of the port's arrays have the same dotted name; rename one key")
        self.arrays = named_arrays(params)
        self.aliases = {name: name for name in self.arrays}
        self.parameters = [
            n for n, x in self.arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)
        ]
        self.statistics, self.layers = [], {}
        self.signature = partial(call or apply, None)

    def run(
        self,
        arrays: Mapping[str, Any],
        args: tuple[Any, ...],
        interceptor: Interceptor | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        # An array that nothing has filled may be NumPy's, which a tracer cannot index.
        own = {n: jax.device_put(self.values(n)) for n in self.parameters if n not in arrays}
        model = self._callable(self._with({**own, **arrays}))
        return model(*args) if self._call is None else self._call(model, *args), {}

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        return self._apply, self._with_cast(arrays)

    def copy_with(self, arrays: Mapping[str, Any]) -> Any:
        return self._apply, self._with(sharded_like(self.arrays, arrays))

    def held_by(self, model: Any) -> dict[str, Any]:
        is_pair = isinstance(model, tuple | list) and len(model) == 2 and callable(model[0])
        return named_arrays(model[1] if is_pair else model)

    def converted(self, result: Any) -> dict[str, Any]:
        return named_arrays(result)

    def dropout_rates(self) -> dict[str, float]:
        return {}

    def parameter_trees(self) -> list[Any]:
        return [
            jax.tree.unflatten(
                self._structure, [x if n in names else None for n, x in self._leaves.items()]
            )
            for names in (set(self.parameters), self.arrays)
        ]

    def _callable(self, params: Any) -> Any:
        return partial(self._apply, params)

    def _with(self, arrays: Mapping[str, Any]) -> Any:
        return jax.tree.unflatten(
            self._structure, [arrays.get(n, leaf) for n, leaf in self._leaves.items()]
        )

    def _with_cast(self, arrays: Mapping[str, Any]) -> Any:
        return self._with({n: cast_and_shard_like(self.arrays[n], x) for n, x in arrays.items()})


class EquinoxModel(PytreeModel):
    def __init__(self, module: Any, call: Call, train: bool | None) -> None:
        import equinox

        super().__init__(lambda module, *args: module(*args), module, call, train)
        self._nn = equinox.nn
        self.layers = dict(_submodules(module, "", equinox.Module))
        self.signature = partial(call, None) if call else getattr(module, "__call__", None)  # noqa: B004

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        return self._with_cast(arrays)

    def copy_with(self, arrays: Mapping[str, Any]) -> Any:
        return self._without_noise(self._with(sharded_like(self.arrays, arrays)))

    def dropout_rates(self) -> dict[str, float]:
        layers = self.layers.items()
        return {name: layer.p for name, layer in layers if isinstance(layer, self._nn.Dropout)}

    def input_axis(self, name: str) -> InputAxis:
        is_built_in = isinstance(
            self.layers.get(parent_name(name)), self._nn.Linear | self._nn.Conv
        )
        return "last" if is_built_in and name.endswith("weight") else None

    def _callable(self, params: Any) -> Any:
        if self.train is not None:
            params = self._nn.inference_mode(params, not self.train)
        return self._without_noise(params)

    def _without_noise(self, params: Any) -> Any:
        def is_dropout(node: Any) -> bool:
            return isinstance(node, self._nn.Dropout)

        def replaced(node: Any) -> Any:
            if not is_dropout(node):
                return node
            return lambda x, **_: deterministic_dropout(x, node.p, shares_mask=False)

        return (
            jax.tree.map(replaced, params, is_leaf=is_dropout) if self.replaces_dropout else params
        )


def named_arrays(pytree: Any) -> dict[str, Any]:
    keyed = jax.tree.leaves_with_path(pytree)
    return {to_dotted_name(path): leaf for path, leaf in keyed if is_numeric(leaf)}


def sharded_like(own: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    shardings = {name: getattr(own[name], "sharding", None) for name in arrays}
    return {
        name: jax.device_put(x, shardings[name])
        if isinstance(shardings[name], NamedSharding)
        else x
        for name, x in arrays.items()
    }


def cast_and_shard_like(like: Any, values: Any) -> jax.Array:
    """Convert `values` to the dtype of `like` and, if that is on a mesh, to its sharding."""
    sharding = getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and isinstance(sharding, NamedSharding):
        return jax.device_put(np.asarray(values, like.dtype), sharding)  # type: ignore[no-any-return]
    return jnp.asarray(values, like.dtype)


def _submodules(module: Any, name: str, kind: type) -> Iterator[tuple[str, Any]]:
    yield name, module
    children = jax.tree.leaves_with_path(module, lambda x: isinstance(x, kind) and x is not module)
    for path, node in children:
        if isinstance(node, kind):
            yield from _submodules(node, join(name, to_dotted_name(path)), kind)


def to_dotted_name(path: tuple[Any, ...]) -> str:
    is_boxed = bool(path) and path[-1] == GetAttrKey("value")  # in an nnx.Param
    return keystr(path[:-1] if is_boxed else path, simple=True, separator=".")


def is_numeric(leaf: Any) -> bool:
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
