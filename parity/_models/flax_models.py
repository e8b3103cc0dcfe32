"""An nnx or linen module as a function of its arrays, by dotted name."""

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util
from jax.extend.core import get_opaque_trace_state

from parity._models.taps import Tap

Call = Callable[..., Any] | None


class FlaxModel(ABC):
    """Each run draws new random keys, so that dropout left on shows as it does in torch.

    Attributes:
        arrays: Every array that the module holds, random state aside.
        weight_names: The parameters and running statistics among them.
        layers: The submodules. Those of a linen module are known once it has run.
    """

    arrays: dict[str, Any]
    weight_names: list[str]
    layers: dict[str, Any]

    def __init__(self, call: Call, train: bool) -> None:
        self._call = call
        self._train = train
        self._runs = itertools.count()

    @abstractmethod
    def run(
        self, arrays: Mapping[str, Any], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The output with `arrays` in place of its own, and those arrays as the call leaves them."""

    @abstractmethod
    def assign(self, arrays: Mapping[str, Any]) -> Any:
        """The caller's module with these values, in its own dtypes."""


def load_flax(module: Any, call: Call = None, train: bool = False) -> FlaxModel:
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


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _outside_transforms(tap: Tap | None) -> Tap:
    """Under the module's own `jit`, `scan` or `remat` a value cannot be taken out, so is not tapped."""
    trace = get_opaque_trace_state()

    def guarded(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if tap is None or get_opaque_trace_state() != trace:
            return call(*args, **kwargs)
        return tap(name, call, args, kwargs)

    return guarded


_NNX_TAP: ContextVar[tuple[Tap, dict[int, str]]] = ContextVar("nnx_tap")


@functools.cache
def _tapped(layer_type: type) -> type:
    """nnx has no hooks, so the layers of each private copy become a subclass that reports in."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        tap, names = _NNX_TAP.get()
        own_call = functools.partial(layer_type.__call__, self)
        return (
            tap(names[id(self)], own_call, args, kwargs)
            if id(self) in names
            else own_call(*args, **kwargs)
        )

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})


class _NnxModel(FlaxModel):
    def __init__(self, module: nnx.Module, call: Call, train: bool) -> None:
        super().__init__(call, train)
        self._module = module
        variables = self._variables(module)
        held = {name: v for name, v in variables.items() if not isinstance(v, nnx.RngState)}
        self.arrays = {
            name: v.get_value() for name, v in held.items() if hasattr(v.get_value(), "shape")
        }
        self.weight_names = [
            n for n in self.arrays if isinstance(held[n], nnx.Param | nnx.BatchStat)
        ]
        self.layers = {_dotted(path): layer for path, layer in nnx.iter_modules(module)}

    def run(
        self, arrays: Mapping[str, Any], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Any]]:
        module = nnx.clone(self._module)
        set_mode: Any = module.train if self._train else module.eval
        set_mode()
        variables, run = self._variables(module), next(self._runs)
        for name, variable in variables.items():
            if name in arrays:
                variable.set_value(arrays[name])
            elif isinstance(variable, nnx.RngCount):
                variable.set_value(variable.get_value() + 1000 * run)
        names = {}
        for path, layer in nnx.iter_modules(module):
            # Embed alone fixes its dtype to its table's when built, and so would narrow every run.
            if isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype:
                layer.dtype = layer.embedding.dtype
            if tap and path and callable(layer):
                names[id(layer)] = _dotted(path)
                object.__setattr__(layer, "__class__", _tapped(type(layer)))
        tap = _outside_transforms(tap)
        token = _NNX_TAP.set((tap, names))
        try:
            whole: Any = module if self._call is None else functools.partial(self._call, module)
            output = tap("", whole, args, {})
        finally:
            _NNX_TAP.reset(token)
        return output, {name: variables[name].get_value() for name in arrays}

    def assign(self, arrays: Mapping[str, Any]) -> nnx.Module:
        variables = self._variables(self._module)
        for name, array in arrays.items():
            variables[name].set_value(jnp.asarray(array, self.arrays[name].dtype))
        return self._module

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
        train: bool,
        *,
        bound: bool,
    ) -> None:
        super().__init__(call, train)
        if not isinstance(variables, Mapping) or not all(
            isinstance(v, Mapping) for v in variables.values()
        ):
            raise TypeError(
                "a linen module's variables must be what its init returned: {'params': ...}"
            )
        self._module, self._boxed, self._bound = module, variables, bound
        self._flat = traverse_util.flatten_dict(linen.unbox(linen.FrozenDict(variables).unfreeze()))
        self._paths = {
            _dotted(path[1:]): path for path, leaf in self._flat.items() if hasattr(leaf, "shape")
        }
        self.arrays = {name: self._flat[path] for name, path in self._paths.items()}
        self.weight_names = [
            n for n, path in self._paths.items() if path[0] in ("params", "batch_stats")
        ]
        self.layers = {}

    def run(
        self, arrays: Mapping[str, Any], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Any]]:
        tap = _outside_transforms(tap)

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name != "__call__" or context.module.scope is None:
                return call(*args, **kwargs)
            name = _dotted(context.module.path)
            self.layers.setdefault(name, context.module.clone(parent=None))
            return tap(name, call, args, kwargs) if name else call(*args, **kwargs)

        def whole(module: linen.Module, *args: Any) -> Any:
            plain = functools.partial(module, **self._mode_arguments(len(args)))
            return tap(
                "", plain if self._call is None else functools.partial(self._call, module), args, {}
            )

        variables = self._with(arrays)
        with linen.intercept_methods(intercept):
            output, changed = self._module.apply(
                variables,
                *args,
                method=whole,
                mutable=[name for name in variables if name != "params"],
                rngs=jax.random.key(next(self._runs)),
            )
        after = traverse_util.flatten_dict(variables | dict(changed))
        return output, {name: after[self._paths[name]] for name in arrays}

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        plain = self._with(
            {name: jnp.asarray(a, self.arrays[name].dtype) for name, a in arrays.items()}
        )
        variables = linen.meta.replace_boxed(linen.FrozenDict(self._boxed).unfreeze(), plain)
        return self._module.bind(variables) if self._bound else (self._module, variables)

    def _with(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {self._paths[name]: array for name, array in arrays.items()}
        return dict(traverse_util.unflatten_dict(self._flat | replaced))

    def _mode_arguments(self, given: int) -> dict[str, bool]:
        """Linen has no `.train()`: the mode is an argument, by one of these names."""
        modes = {"train": self._train, "training": self._train}
        modes |= dict.fromkeys(("deterministic", "use_running_average"), not self._train)
        free = list(inspect.signature(self._module.__call__).parameters)[given:]
        return {
            name: mode
            for name, mode in modes.items()
            if name in free and getattr(self._module, name, None) is None
        }
