"""Wraps a JAX function as one operation of torch's autograd."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from parity._backends.torch_tensors import to_torch
from parity._bridges.dlpack import (
    PLAIN_VALUES,
    conjugate,
    has_x64,
    is_floating,
    main_device,
    to_jax,
    to_tensor,
    x64_error,
)
from parity._bridges.linearizing import (
    Compiled,
    FlatFunction,
    Pullback,
    if_reproduced,
    is_inexact,
    jit_with_static_values,
    linearize,
    replaced,
    with_static_values,
)
from parity._frameworks.torch_internals import is_under_functorch, version_of

# JAX keeps these for each thread, and CUDA runs the backward pass in a thread of its own.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_device,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
    jax.debug_infs,
)


def wrap_function(fn: Callable[..., Any], *, jit: bool) -> Callable[..., Any]:
    target = jit_with_static_values(fn) if jit else fn
    compiled = Compiled() if isinstance(target, jax.stages.Wrapped) else None

    @functools.wraps(fn, updated=())
    def bridged(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(bridged)(*args, **kwargs)
        args, kwargs = with_static_values((args, kwargs)) if jit else (args, kwargs)
        return _call_jax(target, args, kwargs, compiled)

    return bridged


def _call_jax(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    compiled: Compiled | None = None,
) -> Any:
    leaves, structure = jax.tree.flatten((args, kwargs or {}))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    call = _Call(FlatFunction(fn, structure), leaves, compiled)
    operation: Any = _Transformable if _is_transformed(tensors) else _Operation
    if operation is _Operation:
        argnums = (index for index, tensor in enumerate(tensors) if tensor.requires_grad)
        call.argnums = tuple(argnums) if torch.is_grad_enabled() else ()
        if not call.argnums:
            return call.result(call.run([tensor.detach() for tensor in tensors]))
    return call.result(operation.apply(call, *tensors))


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Detect `torch.func` and forward mode, which differentiate without `requires_grad`."""
    return is_under_functorch() or any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


class _Call:
    """One call of the function, from the tensors among its arguments to those among its results.

    Attributes:
        argnums: The indices of the argument tensors that the pullback differentiates.
        live: The indices of the result tensors that the pullback takes a cotangent for.
    """

    def __init__(
        self, function: FlatFunction, leaves: list[Any], compiled: Compiled | None
    ) -> None:
        self._function, self._settings = function, [setting.value for setting in _SETTINGS]
        self._inputs = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._arguments = [
            None if isinstance(leaf, Tensor) else _copy_if_numpy(leaf) for leaf in leaves
        ]
        others = [leaf for leaf in self._arguments if leaf is not None]
        # Any other leaf may be one of `jit`'s static arguments.
        self._compiled = compiled if all(isinstance(x, jax.Array) for x in others) else None
        if not has_x64() and (doubles := [x for x in others if _is_double(x)]):
            raise x64_error(doubles[0].dtype)
        self.argnums: tuple[int, ...] = ()
        self.live: list[int] = []
        self.pullback: Pullback | None = None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Give JAX the settings that it had in the forward pass."""
        with ExitStack() as stack:
            for setting, value in zip(_SETTINGS, self._settings, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            yield

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        home = main_device(tensors)
        self._device = to_jax(torch.empty(1, device=home)).device if home.index else None
        arrays = [to_jax(tensor, self._device) for tensor in tensors]
        result, self.pullback = (self._compiled.linearize if self._compiled else linearize)(
            self._function,
            tuple(self._inputs[index] for index in self.argnums),
            replaced(self._arguments, self._inputs, arrays),
        )
        found = self.split(result)
        if self.pullback:
            self.live = [self._outputs.index(index) for index in self.pullback.live]
        return tuple(_as_tensor(array, home) for array in found)

    def pull(
        self, pullback: Pullback, grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        cotangents = [None if (x := grads[i]) is None else conjugate(x) for i in self.live]
        arrays = [None if x is None else to_jax(x, self._device) for x in cotangents]
        found = list(self._compiled.pull(pullback, arrays) if self._compiled else pullback(arrays))
        pairs = zip(self.argnums, found, strict=True)
        return {index: conjugate(_as_tensor(array, inputs[index].device)) for index, array in pairs}

    def split(self, result: Any) -> list[Any]:
        """Return the result's arrays, and keep its other leaves and its structure for `result`."""
        leaves, self._structure = jax.tree.flatten(result)
        self._outputs = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
        self._rest = replaced(leaves, self._outputs, [None] * len(self._outputs))
        return [leaves[index] for index in self._outputs]

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return jax.tree.unflatten(self._structure, replaced(self._rest, self._outputs, tensors))

    def outputs(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.split(self._function(replaced(self._arguments, self._inputs, arrays)))

    def gradients(
        self, wanted: list[int], arrays: list[jax.Array], cotangents: list[Any], expected: list[Any]
    ) -> Any:
        """Recompute the forward pass and its VJP, in a form that can be differentiated again."""
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]

        def of_wanted(*values: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = self.outputs(*replaced(arrays, wanted, values))
            return [outputs[index] for index in used], outputs

        _, vjp, outputs = jax.vjp(of_wanted, *(arrays[index] for index in wanted), has_aux=True)
        return if_reproduced(outputs, expected, vjp([cotangents[index] for index in used]))

    def tangents(self, arrays: list[jax.Array], tangents: list[Any], expected: list[Any]) -> Any:
        perturbed = [index for index, tangent in enumerate(tangents) if tangent is not None]
        outputs, output_tangents = jax.jvp(
            lambda *values: self.outputs(*replaced(arrays, perturbed, values)),
            [arrays[index] for index in perturbed],
            [tangents[index] for index in perturbed],
        )
        found = [
            x if is_inexact(y) else None for y, x in zip(outputs, output_tangents, strict=True)
        ]
        return if_reproduced(outputs, expected, found)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.run(tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in call.live))
        # The pullback is attached to a saved tensor, so that it is freed with the graph.
        holder: Any = torch.empty(0)
        holder.pullback, call.pullback = call.pullback, None
        holder.outputs = [(output.detach(), version_of(output)) for output in outputs]
        ctx.save_for_backward(*tensors, holder)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        pullback, given = getattr(saved[-1], "pullback", None), [x for x in grads if x is not None]
        with call.settings():
            if not given:
                found = {}
            elif pullback and not (torch.is_grad_enabled() or _is_transformed([*saved, *given])):
                found = call.pull(pullback, grads, saved)
            else:
                wanted = [index for index, is_needed in enumerate(needed) if is_needed]
                cotangents = [None if x is None else conjugate(x) for x in grads]
                arguments = list(saved[: len(needed)]), cotangents, _forward_outputs(ctx, saved)
                input_grads = _call_jax(partial(call.gradients, wanted), arguments)
                pairs = zip(wanted, input_grads, strict=True)
                found = {index: conjugate(x).to(saved[index].device) for index, x in pairs}
        return None, *map(found.get, range(len(needed)))


class _Transformable(_Operation):
    """The operation in the `setup_context` form, which `torch.func` needs and is slower to call."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return call.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in output if not is_floating(x)))
        ctx.save_for_backward(*inputs[1:], *output)
        ctx.save_for_forward(*inputs[1:], *output)
        ctx.outputs = len(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, perturbed = ctx.saved_tensors, list(tangents[1:])
        arguments = list(saved[: len(perturbed)]), perturbed, _forward_outputs(ctx, saved)
        return tuple(_call_jax(ctx.call.tangents, arguments))

    @staticmethod
    def vmap(_: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        outputs = _call_jax(jax.vmap(inputs[0].outputs, in_dims[1:]), inputs[1:])
        return tuple(outputs), (0,) * len(outputs)


def _forward_outputs(ctx: Any, saved: Sequence[Any]) -> list[Tensor | None]:
    """Return the forward pass's outputs, with None for any that have been modified in place."""
    if hasattr(ctx, "outputs"):
        return [output.detach() for output in saved[len(saved) - ctx.outputs :]]
    return [
        x if version_of(x) == version else None for x, version in getattr(saved[-1], "outputs", ())
    ]


def _copy_if_numpy(leaf: Any) -> Any:
    """Copy a NumPy array: JAX may share its memory, and a later write would go undetected."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _is_double(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype in (np.float64, np.complex128)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return isinstance(leaf.dtype, np.dtype)  # a random key stays as it is
    if isinstance(leaf, (np.ndarray, np.generic, *PLAIN_VALUES)):
        return not isinstance(leaf, PLAIN_VALUES)
    raise TypeError(
        f"the JAX function returned a {type(leaf).__name__}, which is neither an array nor a pytree; "
        "return its arrays in a tuple or dict, or register the class with jax.tree_util"
    )


def _as_tensor(array: Any, device: torch.device) -> Tensor:
    view = to_tensor(array) if isinstance(array, jax.Array) else to_torch(np.array(array))
    return view.to(device, copy=True)
