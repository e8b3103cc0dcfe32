"""An nnx or linen module as a function of its arrays, by dotted name."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, linen, nnx, traverse_util
from jax.extend.core import get_opaque_trace_state

from parity._models.interceptors import Interceptor
from parity._models.model import Call, InputAxis, Model, deterministic_dropout
from parity._models.names import parent_name
from parity._models.pytree_models import cast_and_shard_like, named_arrays, sharded_like

_ATTENTIONS = (nnx.MultiHeadAttention, linen.MultiHeadDotProductAttention)
_WEIGHT_NORMS = (nnx.WeightNorm, linen.WeightNorm)
_INPUTS_FIRST = (
    nnx.Linear,
    nnx.LinearGeneral,
    nnx.Conv,
    linen.Dense,
    linen.DenseGeneral,
    linen.Conv,
)


class FlaxModel(Model):
    """Each run draws new random keys, so that active dropout is detected as it is in torch."""

    framework = "jax"

    def __init__(self, module: Any, call: Call, train: bool | None) -> None:
        super().__init__(call, train)
        self._module, self.concatenate = module, jnp.concatenate
        self._runs = itertools.count()
        self.signature = (
            (module.__call__ if callable(module) else None)
            if call is None
            else functools.partial(call, None)
        )

    def input_axis(self, name: str) -> InputAxis:
        is_built_in = isinstance(self.layers.get(parent_name(name)), _INPUTS_FIRST)
        return "first" if is_built_in and name.endswith("kernel") else None

    def dropout_rates(self) -> dict[str, float]:
        return {
            name: layer.dropout_rate if isinstance(layer, _ATTENTIONS) else layer.rate
            for name, layer in self.layers.items()
            if isinstance(layer, (nnx.Dropout, linen.Dropout, *_ATTENTIONS))
        }

    def _drop_weight_norm_epsilon(self, layer: Any) -> None:
        if self.matches_torch and isinstance(layer, _WEIGHT_NORMS) and layer.epsilon == 1e-12:
            object.__setattr__(layer, "epsilon", 0.0)
            self.add_note(
                "Flax's WeightNorm adds 1e-12 under its square root, and torch's does not. "
                "That epsilon was set to 0 for the comparison."
            )

    def _buffers(self, value: Callable[[str], Any]) -> dict[str, Any]:
        return {name: jax.lax.stop_gradient(value(name)) for name in self.buffers if self.train}


def load_flax(module: Any, call: Call = None, train: bool | None = False) -> FlaxModel:
    if isinstance(module, nnx.Module):
        return _NnxModel(module, call, train)
    if isinstance(module, linen.Module) and module.scope is not None:
        return _LinenModel(*module.unbind(), call, train, bound=True)
    if (
        isinstance(module, tuple | list)
        and len(module) == 2
        and isinstance(module[0], linen.Module)
    ):
        return _LinenModel(module[0], module[1], call, train, bound=False)
    raise TypeError(
        f"the Flax module is a {type(module).__name__}; pass an nnx.Module, or a linen module with "
        "its variables, as module.bind(variables) or (module, variables)"
    )


def unboxed(tree: Any) -> Any:
    """Replace each nnx variable with its array."""
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _outside_transforms(interceptor: Interceptor | None) -> Interceptor:
    """Skip the calls under the module's own `jit`, `scan` or `remat`, whose tracers must not leak."""
    trace = get_opaque_trace_state()

    def guarded(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if interceptor is None or get_opaque_trace_state() != trace:
            return call(*args, **kwargs)
        return interceptor(name, call, args, kwargs)

    return guarded


_NNX_INTERCEPTOR: ContextVar[tuple[Interceptor, dict[int, str]]] = ContextVar("nnx_tap")


@functools.cache
def _intercepted(layer_type: type) -> type:
    """nnx has no hooks, so each layer of the private copy becomes a subclass that intercepts calls."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        interceptor, names = _NNX_INTERCEPTOR.get()
        own_call = functools.partial(layer_type.__call__, self)
        return (
            interceptor(names[id(self)], own_call, args, kwargs)
            if id(self) in names
            else own_call(*args, **kwargs)
        )

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})


class _NnxDeterministicDropout(nnx.Dropout):
    def __call__(self, inputs: Any, **options: Any) -> Any:
        return _instead_of_dropout(super().__call__, self, inputs, **options)


def _instead_of_dropout(
    call: Callable[..., Any], layer: Any, inputs: Any, *args: Any, **options: Any
) -> Any:
    """A layer that is disabled, by an attribute or an argument, returns the input object itself."""
    if call(inputs, *args, **options) is inputs:
        return inputs
    return deterministic_dropout(inputs, layer.rate, shares_mask=bool(layer.broadcast_dims))


class _NnxModel(FlaxModel):
    def __init__(self, module: nnx.Module, call: Call, train: bool | None) -> None:
        super().__init__(module, call, train)
        variables = self._variables(module)
        held = {name: v for name, v in variables.items() if not isinstance(v, nnx.RngState)}
        self.arrays = {
            name: v.get_value() for name, v in held.items() if hasattr(v.get_value(), "shape")
        }
        self.aliases = {name: name for name in self.arrays}
        self.parameters = [name for name in self.arrays if isinstance(held[name], nnx.Param)]
        self.statistics = [name for name in self.arrays if isinstance(held[name], nnx.BatchStat)]
        self.layers = {_dotted(path): layer for path, layer in nnx.iter_modules(module)}

    def run(
        self,
        arrays: Mapping[str, Any],
        args: tuple[Any, ...],
        interceptor: Interceptor | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        module = nnx.clone(self._module)
        if self.train is not None:
            set_mode: Any = module.train if self.train else module.eval
            set_mode()
        variables, run = self._variables(module), next(self._runs)
        for name, variable in variables.items():
            if name in arrays:
                variable.set_value(arrays[name])
            elif isinstance(variable, nnx.RngCount):
                variable.set_value(variable.get_value() + 1000 * run)
        names = {}
        for path, layer in nnx.iter_modules(module):
            # Only Embed fixes its dtype when it is built, which would lower every run's precision.
            if isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype:
                layer.dtype = layer.embedding.dtype
            self._adapt(layer)
            if interceptor and path and callable(layer):
                names[id(layer)] = _dotted(path)
                object.__setattr__(layer, "__class__", _intercepted(type(layer)))
        interceptor = _outside_transforms(interceptor)
        token = _NNX_INTERCEPTOR.set((interceptor, names))
        try:
            call_module: Any = (
                module if self._call is None else functools.partial(self._call, module)
            )
            output = interceptor("", call_module, args, {})
        finally:
            _NNX_INTERCEPTOR.reset(token)
        return output, self._buffers(lambda name: variables[name].get_value())

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        variables = self._variables(self._module)
        for name, array in arrays.items():
            variables[name].set_value(cast_and_shard_like(self.arrays[name], array))
        return self._module

    def copy_with(self, arrays: Mapping[str, Any]) -> Any:
        # Every array is new, since a step may donate its buffers.
        module = nnx.clone(self._module)
        nnx.update(module, jax.tree.map(jnp.copy, nnx.state(module, nnx.RngState)))
        variables = self._variables(module)
        for name, array in sharded_like(self.arrays, arrays).items():
            variables[name].set_value(array)
        for _, layer in nnx.iter_modules(module):
            self._adapt(layer)
        return module

    def _adapt(self, layer: Any) -> None:
        if self.replaces_dropout and isinstance(layer, nnx.Dropout):
            object.__setattr__(layer, "__class__", _NnxDeterministicDropout)
        elif self.replaces_dropout and isinstance(layer, _ATTENTIONS):
            layer.dropout_rate = 0.0
        self._drop_weight_norm_epsilon(layer)

    def converted(self, result: Any) -> dict[str, Any]:
        if isinstance(result, nnx.Module):
            return _NnxModel(result, None, None).arrays
        return named_arrays(result)

    def parameter_trees(self) -> list[Any]:
        params = nnx.state(self._module, nnx.Param)
        return [params, unboxed(params), nnx.to_pure_dict(params), nnx.state(self._module)]

    @staticmethod
    def _variables(module: nnx.Module) -> dict[str, Any]:
        nodes = nnx.iter_graph(module)
        return {_dotted(path): node for path, node in nodes if isinstance(node, nnx.Variable)}


class _LinenModel(FlaxModel):
    def __init__(
        self,
        module: linen.Module,
        variables: Mapping[str, Any],
        call: Call,
        train: bool | None,
        *,
        bound: bool,
    ) -> None:
        super().__init__(module, call, train)
        if not isinstance(variables, Mapping) or not all(
            isinstance(v, Mapping) for v in variables.values()
        ):
            raise TypeError(
                "a linen module's variables must be what its `init` returned: {'params': ...}"
            )
        self._boxed, self._bound = variables, bound
        self._flat = traverse_util.flatten_dict(linen.unbox(linen.FrozenDict(variables).unfreeze()))
        self._paths = {
            _dotted(path[1:]): path for path, leaf in self._flat.items() if hasattr(leaf, "shape")
        }
        self.arrays = {name: self._flat[path] for name, path in self._paths.items()}
        self.aliases = {name: name for name in self.arrays}
        self.parameters = [name for name, path in self._paths.items() if path[0] == "params"]
        self.statistics = [name for name, path in self._paths.items() if path[0] == "batch_stats"]
        self.layers = {}

    def run(
        self,
        arrays: Mapping[str, Any],
        args: tuple[Any, ...],
        interceptor: Interceptor | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        interceptor = _outside_transforms(interceptor)

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name != "__call__" or context.module.scope is None:
                return call(*args, **kwargs)
            name = _dotted(context.module.path)
            self.layers.setdefault(name, context.module.clone(parent=None))
            call = self._adapted(call, context.module)
            return interceptor(name, call, args, kwargs) if name else call(*args, **kwargs)

        def call_module(module: linen.Module, *args: Any) -> Any:
            plain = functools.partial(module, **self._mode_arguments(len(args)))
            return interceptor(
                "", plain if self._call is None else functools.partial(self._call, module), args, {}
            )

        variables = self._with(arrays)
        with linen.intercept_methods(intercept):
            output, changed = self._module.apply(
                variables,
                *args,
                method=call_module,
                mutable=[name for name in variables if name != "params"],
                rngs=jax.random.key(next(self._runs)),
            )
        after = traverse_util.flatten_dict(variables | dict(changed))
        return output, self._buffers(lambda name: after[self._paths[name]])

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        return self.copy_with(
            {n: cast_and_shard_like(self.arrays[n], x) for n, x in arrays.items()}
        )

    def training(self) -> AbstractContextManager[Any]:
        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            is_call = context.method_name == "__call__" and context.module.scope is not None
            return (self._adapted(call, context.module) if is_call else call)(*args, **kwargs)

        return linen.intercept_methods(intercept)

    def _adapted(self, call: Callable[..., Any], layer: Any) -> Callable[..., Any]:
        if self.replaces_dropout and isinstance(layer, linen.Dropout):
            return functools.partial(_instead_of_dropout, call, layer)
        if self.replaces_dropout and isinstance(layer, _ATTENTIONS):
            object.__setattr__(layer, "dropout_rate", 0.0)
        self._drop_weight_norm_epsilon(layer)
        return call

    def copy_with(self, arrays: Mapping[str, Any]) -> Any:
        plain = self._with(sharded_like(self.arrays, arrays))
        variables = linen.meta.replace_boxed(linen.FrozenDict(self._boxed).unfreeze(), plain)
        return self._module.bind(variables) if self._bound else (self._module, variables)

    def converted(self, result: Any) -> dict[str, Any]:
        if isinstance(result, linen.Module | tuple):
            return load_flax(result).arrays
        collections = result.values() if "params" in result else [result]
        return {n: x for c in collections for n, x in named_arrays(c).items()}

    def parameter_trees(self) -> list[Any]:
        params = self._boxed.get("params", {})
        trees: list[Any] = [params, {"params": params}, self._boxed]
        return [form(tree) for tree in trees for form in (core.unfreeze, core.freeze, linen.unbox)]

    def _with(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {self._paths[name]: array for name, array in arrays.items()}
        return dict(traverse_util.unflatten_dict(self._flat | replaced))

    def _mode_arguments(self, given: int) -> dict[str, bool]:
        """Linen has no `.train()`: the mode is an argument, by one of these names."""
        modes = dict.fromkeys(("train", "training"), bool(self.train))
        modes |= dict.fromkeys(("deterministic", "use_running_average"), not self.train)
        free = list(inspect.signature(self._module.__call__).parameters)[given:]
        return {
            name: mode
            for name, mode in modes.items()
            if name in free and getattr(self._module, name, None) is None
        }
