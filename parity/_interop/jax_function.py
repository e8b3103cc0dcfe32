"""A JAX function as one operation of torch's autograd."""

import functools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from parity._backends.torch_tensors import to_torch
from parity._interop.dlpack import (
    PLAIN_VALUES,
    conjugate,
    has_x64,
    is_floating,
    needs_x64,
    to_jax,
    to_tensor,
)
from parity._interop.linearizing import (
    Compiled,
    FlatFunction,
    Pullback,
    boxed,
    if_repeated,
    is_inexact,
    jit_with_boxes,
    linearize,
    replaced,
)


def wrap_function(fn: Callable[..., Any], *, jit: bool) -> Callable[..., Any]:
    target = jit_with_boxes(fn) if jit else fn
    compiled = Compiled() if isinstance(target, jax.stages.Wrapped) else None

    @functools.wraps(fn, updated=())
    def bridged(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(bridged)(*args, **kwargs)
        args, kwargs = boxed((args, kwargs)) if jit else (args, kwargs)
        return _cross(target, args, kwargs, compiled)

    return bridged


def _cross(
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
        varied = (index for index, tensor in enumerate(tensors) if tensor.requires_grad)
        call.varied = tuple(varied) if torch.is_grad_enabled() else ()
        if not call.varied:
            return call.result(call.run([tensor.detach() for tensor in tensors]))
    return call.result(operation.apply(call, *tensors))


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Under `torch.func` or in forward mode, `requires_grad` does not say what is differentiated."""
    return torch._C._are_functorch_transforms_active() or any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


class _Call:
    """One call of the function, from the tensors among its arguments to those among its results.

    Attributes:
        varied: The argument tensors that the pullback differentiates, by index.
        live: The result tensors that it takes a cotangent for.
        borrowed: Those of them whose memory the pullback still needs.
    """

    def __init__(
        self, function: FlatFunction, leaves: list[Any], compiled: Compiled | None
    ) -> None:
        self._function, self.x64 = function, has_x64()
        self._inputs = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._arguments = [None if isinstance(leaf, Tensor) else _private(leaf) for leaf in leaves]
        others = [leaf for leaf in self._arguments if leaf is not None]
        # Any other leaf may be one of `jit`'s static arguments.
        self._compiled = compiled if all(isinstance(x, jax.Array) for x in others) else None
        for array in others if not self.x64 else ():
            if isinstance(array, np.ndarray) and array.dtype in (np.float64, np.complex128):
                raise needs_x64(array.dtype)
        self.varied: tuple[int, ...] = ()
        self.live: list[int] = []
        self.borrowed: list[int] = []
        self.pullback: Pullback | None = None

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        arrays = [to_jax(tensor) for tensor in tensors]
        result, self.pullback = (self._compiled.linearize if self._compiled else linearize)(
            self._function,
            tuple(self._inputs[index] for index in self.varied),
            replaced(self._arguments, self._inputs, arrays),
        )
        found = self.split(result)
        del result
        if self.pullback:
            kept = {id(array) for array in jax.tree.leaves(self.pullback)}
            self.live = [self._outputs.index(index) for index in self.pullback.live]
            self.borrowed = [index for index in self.live if id(found[index]) in kept]
        return tuple(_as_tensors(found, tensors, self.borrowed))

    def pull(self, pullback: Pullback, grads: Sequence[Tensor | None]) -> dict[int, Tensor]:
        cotangents = [None if (x := grads[i]) is None else conjugate(x) for i in self.live]
        arrays = [None if x is None else to_jax(x) for x in cotangents]
        found = list(self._compiled.pull(pullback, arrays) if self._compiled else pullback(arrays))
        given = [x for x in cotangents if x is not None]
        return dict(zip(self.varied, map(conjugate, _as_tensors(found, given, ())), strict=True))

    def split(self, result: Any) -> list[Any]:
        """The result's arrays. The rest of it is kept for `result`."""
        leaves, self._structure = jax.tree.flatten(result)
        self._outputs = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
        self._rest = replaced(leaves, self._outputs, [None] * len(self._outputs))
        return [leaves[index] for index in self._outputs]

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return jax.tree.unflatten(self._structure, replaced(self._rest, self._outputs, tensors))

    def outputs(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.split(self._function(replaced(self._arguments, self._inputs, arrays)))

    def gradients(
        self, wanted: list[int], arrays: list[jax.Array], cotangents: list[Any], earlier: list[Any]
    ) -> Any:
        """From the start, as a function that can itself be differentiated."""
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]

        def of_wanted(*values: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = self.outputs(*replaced(arrays, wanted, values))
            return [outputs[index] for index in used], outputs

        _, vjp, outputs = jax.vjp(of_wanted, *(arrays[index] for index in wanted), has_aux=True)
        return if_repeated(outputs, earlier, vjp([cotangents[index] for index in used]))

    def tangents(self, arrays: list[jax.Array], tangents: list[Any], earlier: list[Any]) -> Any:
        moved = [index for index, tangent in enumerate(tangents) if tangent is not None]
        outputs, pushed = jax.jvp(
            lambda *values: self.outputs(*replaced(arrays, moved, values)),
            [arrays[index] for index in moved],
            [tangents[index] for index in moved],
        )
        found = [x if is_inexact(y) else None for y, x in zip(outputs, pushed, strict=True)]
        return if_repeated(outputs, earlier, found)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.run(tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in call.live))
        # Riding on a saved tensor, the pullback is freed when torch frees the graph.
        holder: Any = torch.empty(0)
        holder.pullback, call.pullback = call.pullback, None
        holder.outputs = [(output.detach(), output._version) for output in outputs]
        # Saving a tensor makes the backward pass raise if it has been written to since.
        ctx.save_for_backward(*tensors, *(outputs[index] for index in call.borrowed), holder)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        pullback, given = getattr(saved[-1], "pullback", None), [x for x in grads if x is not None]
        with jax.enable_x64(call.x64):
            if not given:
                found = {}
            elif pullback and not (torch.is_grad_enabled() or _is_transformed([*saved, *given])):
                found = call.pull(pullback, grads)
            else:
                wanted = [index for index, is_needed in enumerate(needed) if is_needed]
                cotangents = [None if x is None else conjugate(x) for x in grads]
                arguments = list(saved[: len(needed)]), cotangents, _earlier(ctx, saved)
                pulled = _cross(partial(call.gradients, wanted), arguments)
                found = dict(zip(wanted, map(conjugate, pulled), strict=True))
        return None, *map(found.get, range(len(needed)))


class _Transformable(_Operation):
    """In the form that `torch.func` needs, which is slower to call."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        outputs = call.run(tensors)
        return tuple(y.clone() if any(y is x for x in tensors) else y for y in outputs)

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
        saved, moved = ctx.saved_tensors, list(tangents[1:])
        arguments = list(saved[: len(moved)]), moved, _earlier(ctx, saved)
        return tuple(_cross(ctx.call.tangents, arguments))

    @staticmethod
    def vmap(_: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        outputs = _cross(jax.vmap(inputs[0].outputs, in_dims[1:]), inputs[1:])
        return tuple(outputs), (0,) * len(outputs)


def _earlier(ctx: Any, saved: Sequence[Any]) -> list[Tensor | None]:
    """The forward pass's results, as far as they are still known."""
    if hasattr(ctx, "outputs"):
        return [output.detach() for output in saved[len(saved) - ctx.outputs :]]
    return [
        x if x._version == version else None for x, version in getattr(saved[-1], "outputs", ())
    ]


def _private(leaf: Any) -> Any:
    """JAX may borrow a NumPy array's memory, and nothing would show a later write to it."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return isinstance(leaf.dtype, np.dtype)  # a random key stays as it is
    if isinstance(leaf, (np.ndarray, np.generic, *PLAIN_VALUES)):
        return not isinstance(leaf, PLAIN_VALUES)
    raise TypeError(
        f"the JAX function returned a {type(leaf).__name__}, which is neither an array nor a pytree; "
        "return its arrays in a tuple or dict, or register the class with jax.tree_util"
    )


def _as_tensors(arrays: list[Any], given: Sequence[Tensor], guarded: Sequence[int]) -> list[Tensor]:
    """Tensors may be written to, so an array that anything else holds is copied.

    Args:
        given: The tensors that were lent to JAX. One that comes back is returned itself.
        guarded: By index, those whose writes the backward pass will notice.
    """
    arrays.append(object())
    holders = [sys.getrefcount(arrays[index]) for index in range(len(arrays))]
    arrays.pop()
    lent = {tensor.data_ptr(): tensor for tensor in given if tensor.layout == torch.strided}
    tensors, taken = [], set()
    for index, array in enumerate(arrays):
        tensor = to_tensor(array) if isinstance(array, jax.Array) else to_torch(np.array(array))
        address = tensor.data_ptr()
        if address in lent and address not in taken and _is_same_view(lent[address], tensor):
            tensor = lent[address]
        elif (
            address in lent
            or address in taken
            or (index not in guarded and holders[index] > holders[-1])
        ):
            tensor = tensor.clone()
        tensors.append(tensor)
        taken.add(address)
    return tensors


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and one.is_contiguous()
