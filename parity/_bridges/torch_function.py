"""Wraps a torch function as one operation that JAX can trace, differentiate and vectorize."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from torch import Tensor, nn

from parity._bridges.callbacks import (
    Work,
    is_staging,
    is_traced,
    loop_variant,
    run_eagerly,
    staged,
    varying_like,
)
from parity._bridges.dlpack import has_x64, main_device, to_tensor, x64_error
from parity._bridges.layout import Layout
from parity._bridges.linearizing import FlatFunction, is_inexact, replaced
from parity._bridges.torch_call import RESIDUAL, Captured, TorchCall
from parity._bridges.trial import run_on_trial
from parity._isolation.captured import reachable

_MAX_SIGNATURES = 32  # the size of the cache of result shapes and compiled callbacks


def wrap_function(
    fn: Callable[..., Any], result_shapes: Any, captured: Captured | None = None
) -> Callable[..., Any]:
    @functools.cache
    def modules() -> list[nn.Module]:
        return list((captured or _captured_by(fn)).modules)

    @functools.lru_cache(_MAX_SIGNATURES)
    def operation_for(signature: _Signature) -> _Operation:
        function = FlatFunction(fn, signature.structure)
        return _Operation(function, signature, captured or _captured_by(fn))

    @functools.wraps(fn, updated=())
    def bridged(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [_converted_leaf(leaf) for leaf in leaves]
        modes = tuple(module.training for module in modules())
        signature = _Signature(structure, tuple(map(_kind_of, leaves)), has_x64(), modes)
        operation = operation_for(signature)
        if result_shapes is not None and operation.known is None:
            shapes = result_shapes(*args, **kwargs) if callable(result_shapes) else result_shapes
            operation.known = _Known(Layout(shapes, signature.x64), has_effects=True)  # to be safe
        return _Crossing(operation)([leaf for leaf in leaves if isinstance(leaf, jax.Array)])

    return bridged


def _captured_by(fn: Callable[..., Any]) -> Captured:
    """It computes on the device of its weights, or of any tensor of its own on an accelerator."""
    found = list(reachable([fn]))
    tensors = [x for x in found if isinstance(x, Tensor) and not x.is_meta]
    placed = [x for x in tensors if not x.is_cpu or isinstance(x, nn.Parameter)]
    modules = [x for x in found if isinstance(x, nn.Module)]
    return Captured(modules, main_device(placed) if placed else None)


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
    modes: tuple[bool, ...]  # whether each module that the function uses is training


class _Known(NamedTuple):
    layout: Layout
    has_effects: bool


@jax.tree_util.register_static
class _Argnums(tuple[int, ...]):
    """The indices of the arguments that are differentiated."""


class _Operation:
    """The function for one signature, with what its calls share.

    Attributes:
        known: What the latest eager call or a trial has shown, for the calls that JAX traces.
    """

    def __init__(self, function: FlatFunction, signature: _Signature, captured: Captured) -> None:
        kinds = signature.leaves
        indices = [index for index, kind in enumerate(kinds) if isinstance(kind, _Type)]
        rest = [kind.value if isinstance(kind, _Static) else None for kind in kinds]

        def of_tensors(tensors: list[Tensor]) -> Any:
            return function(replaced(rest, indices, tensors))

        self.call = TorchCall(of_tensors, signature.x64, captured)
        self.types = [jax.ShapeDtypeStruct(*kind) for kind in kinds if isinstance(kind, _Type)]
        self.known: _Known | None = None
        self._x64 = signature.x64
        self.staged_forward = functools.lru_cache(_MAX_SIGNATURES)(self._stage_forward)
        self.staged_backward = functools.cache(self._stage_backward)

    def learn(self, arrays: Sequence[jax.Array]) -> _Known:
        if self.known is None:
            given = None if is_traced(arrays) else list(map(to_tensor, arrays))
            result, has_effects = run_on_trial(self.call, self.types, given)
            self.known = _Known(Layout(result, self._x64), has_effects)
        return self.known

    def _stage_forward(self, argnums: tuple[int, ...], known: _Known) -> Callable[..., Any]:
        def work(tensors: list[Tensor]) -> list[Tensor]:
            arguments = tensors[: len(self.types)]
            found = self.call.forward(argnums, known.layout, arguments)
            if found.has_effects and not known.has_effects:
                self.call.require_no_effects(arguments)
            return found.tensors

        shapes = known.layout.shapes + [RESIDUAL] * bool(argnums)
        return _first_order(work, shapes, known.has_effects or known.layout.has_constants)

    def _stage_backward(
        self, argnums: tuple[int, ...], used: tuple[int, ...]
    ) -> Callable[..., Any]:
        shapes = [self.types[index] for index in argnums]
        return _first_order(partial(self.call.backward, argnums, used), shapes, False)


class _Crossing:
    """One call. It has its own layout, since another thread's call may give another."""

    def __init__(self, operation: _Operation) -> None:
        self._operation = operation
        self._known: _Known | None = None

    def __call__(self, arrays: list[jax.Array]) -> Any:
        # A call with effects must run every time, even if its arguments never change.
        has_effects = is_staging() and self._operation.learn(arrays).has_effects
        if has_effects or is_traced(arrays):
            traceable = jax.custom_vjp(partial(self._run, ()))
            traceable.defvjp(self._forward, self._backward, symbolic_zeros=True)
            extra = loop_variant() if has_effects else []
            found = traceable(*varying_like([*arrays, *extra], arrays))
        else:
            found = self._run((), *arrays)
        assert self._known is not None
        return self._known.layout.filled(found)

    def _forward(self, *primals: Any) -> tuple[list[jax.Array], Any]:
        arrays = [_as_array(primal.value) for primal in primals]
        argnums = _Argnums(
            i for i, x in enumerate(primals) if x.perturbed and is_inexact(arrays[i])
        )
        found = self._run(tuple(argnums), *arrays)
        if not argnums:
            return found, (argnums, [None] * len(arrays), None)
        return found[:-1], (argnums, arrays, found[-1])

    def _backward(self, residuals: Any, cotangents: list[Any]) -> tuple[jax.Array | None, ...]:
        argnums, arrays, residual = residuals
        operation, no_grads = self._operation, [None] * len(arrays)
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        used = {
            i: _as_array(x)
            for i, x in given.items()
            if jnp.issubdtype(jnp.result_type(x), jnp.inexact)
        }
        if not (argnums and used):
            return tuple(no_grads)
        operands = [*arrays[: len(operation.types)], *used.values(), residual]
        indices = tuple(argnums), tuple(used)
        if is_traced(operands):
            found = varying_like(operation.staged_backward(*indices)(*operands), operands)
        else:
            found = run_eagerly(partial(operation.call.backward, *indices), operands)
        return tuple(replaced(no_grads, argnums, found))

    def _run(self, argnums: tuple[int, ...], *arrays: jax.Array) -> list[jax.Array]:
        operation = self._operation
        if is_traced(arrays):
            self._known = self._known or operation.learn(arrays)
            return varying_like(operation.staged_forward(argnums, self._known)(*arrays), arrays)

        def work(tensors: list[Tensor]) -> list[Tensor]:
            found = operation.call.forward(argnums, None, tensors[: len(operation.types)])
            self._known = operation.known = _Known(found.layout, found.has_effects)
            return found.tensors

        return run_eagerly(work, arrays)


def _first_order(
    work: Work, shapes: list[jax.ShapeDtypeStruct], has_side_effect: bool
) -> Callable[..., Any]:
    callback: Any = jax.custom_jvp(staged(work, shapes, has_side_effect=has_side_effect))
    callback.defjvp(_refuse_derivative)
    return callback  # type: ignore[no-any-return]


def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "as_jax gives first derivatives in reverse mode alone. Take a higher one inside the torch "
        "function, with torch.func.grad"
    )


def _converted_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if dtype != leaf.dtype and (is_inexact(leaf) or (leaf.astype(dtype) != leaf).any()):
            raise x64_error(leaf.dtype)
        return jnp.asarray(leaf)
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
