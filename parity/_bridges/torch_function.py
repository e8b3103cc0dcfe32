"""Wraps a torch function as one operation that JAX can trace, differentiate and vectorize."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero
from torch import Tensor

from parity._bridges.callbacks import Work, is_staging, is_traced, run_eagerly, staged, varying_like
from parity._bridges.dlpack import has_x64, main_device, x64_error
from parity._bridges.linearizing import FlatFunction, is_inexact, replaced
from parity._bridges.placeholders import run_on_placeholders
from parity._bridges.torch_call import RESIDUAL, TorchCall
from parity._isolation.captured import reachable

_MAX_SIGNATURES = 32  # the size of the cache of result shapes and compiled callbacks


def wrap_function(
    fn: Callable[..., Any], result_shapes: Any, device: torch.device | None = None
) -> Callable[..., Any]:
    @functools.lru_cache(_MAX_SIGNATURES)
    def operation_for(signature: _Signature) -> _Operation:
        return _Operation(
            FlatFunction(fn, signature.structure), signature, device or _device_of(fn)
        )

    @functools.wraps(fn, updated=())
    def bridged(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [_converted_leaf(leaf) for leaf in leaves]
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        operation = operation_for(_Signature(structure, tuple(map(_kind_of, leaves)), has_x64()))
        if result_shapes is not None and not operation.call.is_known:
            shapes = result_shapes(*args, **kwargs) if callable(result_shapes) else result_shapes
            operation.call.set_layout(shapes)
            operation.call.is_random = True  # it has not run, so assume that it is
        if not is_traced(arrays):
            return operation.call.result(operation.primal(*arrays))
        return operation.call.result(operation.traceable(*varying_like(arrays, arrays)))

    return bridged


def _device_of(fn: Callable[..., Any]) -> torch.device | None:
    """The device of the weights that a function captures, or of any tensor on an accelerator."""
    tensors = [x for x in reachable([fn]) if isinstance(x, Tensor) and not x.is_meta]
    placed = [x for x in tensors if not x.is_cpu or isinstance(x, torch.nn.Parameter)]
    return main_device(placed) if placed else None


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Static:
    """A non-array argument. Numbers and strings compare by value, and other objects by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_plain = isinstance(value, int | float | complex | str | bytes)
        self._key = (type(value), repr(value)) if is_plain else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


class _Signature(NamedTuple):
    structure: Any
    leaves: tuple[_Type | _Static, ...]
    x64: bool


@jax.tree_util.register_static
class _Argnums(tuple[int, ...]):
    """The indices of the arguments that are differentiated."""


class _Operation:
    """The function for one signature, from a list of arrays to a list of arrays."""

    def __init__(
        self, function: FlatFunction, signature: _Signature, device: torch.device | None
    ) -> None:
        kinds = signature.leaves
        indices = [index for index, kind in enumerate(kinds) if isinstance(kind, _Type)]
        rest = [kind.value if isinstance(kind, _Static) else None for kind in kinds]

        def of_tensors(tensors: list[Tensor]) -> Any:
            return function(replaced(rest, indices, tensors))

        self.call = TorchCall(of_tensors, signature.x64, device)
        self._types = [jax.ShapeDtypeStruct(*kind) for kind in kinds if isinstance(kind, _Type)]
        self._staged: dict[Any, Callable[..., list[jax.Array]]] = {}
        self.traceable = jax.custom_vjp(self.primal)
        self.traceable.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def primal(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._run((), arrays)

    def _forward(self, *primals: Any) -> tuple[list[jax.Array], Any]:
        arrays = [_as_array(primal.value) for primal in primals]
        argnums = _Argnums(
            i for i, x in enumerate(primals) if x.perturbed and is_inexact(arrays[i])
        )
        found = self._run(tuple(argnums), arrays)
        if not argnums:
            return found, (argnums, [], None)
        return found[:-1], (argnums, arrays, found[-1])

    def _backward(self, residuals: Any, cotangents: list[Any]) -> tuple[jax.Array | None, ...]:
        argnums, arrays, residual = residuals
        no_grads = [None] * len(self._types)
        used = tuple(
            index
            for index, cotangent in enumerate(cotangents)
            if not isinstance(cotangent, SymbolicZero) and is_inexact(cotangent)
        )
        if not (argnums and used):
            return tuple(no_grads)
        given = [*arrays, *(_as_array(cotangents[index]) for index in used), residual]
        work = partial(self.call.backward, tuple(argnums), used)
        if is_traced(given):
            shapes = [self._types[index] for index in argnums]
            found = varying_like(self._stage((*argnums, used), work, shapes, False)(*given), given)
        else:
            found = run_eagerly(work, given)
        return tuple(replaced(no_grads, argnums, found))

    def _run(self, argnums: tuple[int, ...], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        call = self.call
        if not is_traced(arrays):
            found = run_eagerly(partial(call.forward, argnums, False), arrays)
            if not (call.is_random and is_staging()):  # staging would freeze one random draw
                return found
        if not call.is_known:
            result, call.is_random = run_on_placeholders(call.evaluate, self._types, call.device)
            call.set_layout(result)
        shapes = call.shapes() + [RESIDUAL] * bool(argnums)
        work = partial(call.forward, argnums, True)
        callback = self._stage(argnums, work, shapes, call.has_side_effect())
        return varying_like(callback(*arrays), arrays)

    def _stage(
        self, name: Any, work: Work, shapes: list[jax.ShapeDtypeStruct], has_side_effect: bool
    ) -> Callable[..., list[jax.Array]]:
        key = name, *shapes, has_side_effect
        if key not in self._staged:
            self._staged[key] = jax.custom_jvp(
                staged(work, shapes, has_side_effect=has_side_effect)
            )
            self._staged[key].defjvp(_refuse_derivative)  # type: ignore[attr-defined]
        return self._staged[key]


def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "as_jax gives first derivatives in reverse mode alone. Take a higher one inside the torch "
        "function, with torch.func.grad"
    )


def _converted_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        array = jnp.asarray(leaf)
        if array.dtype != leaf.dtype and (is_inexact(leaf) or (np.asarray(array) != leaf).any()):
            raise x64_error(leaf.dtype)
        return array
    if isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype):
        raise TypeError(
            f"an array of {leaf.dtype} has no torch equivalent; pass the random numbers"
        )
    return leaf


def _as_array(value: Any) -> jax.Array:
    """Convert to an array: a custom rule gets a Python number if `grad` was called on one."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _kind_of(leaf: Any) -> _Type | _Static:
    return _Type(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else _Static(leaf)
