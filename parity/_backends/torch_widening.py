"""Makes torch use a higher precision wherever code asks for a lower one, forward and backward."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # its documented import path

from parity._backends.torch_tensors import to_torch
from parity._core.arrays import Precision, epsilon, to_numpy
from parity._core.pytrees import KeyPath
from parity._core.side import Mode

# These round their data before any operator is dispatched.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_IMPORT = torch.ops.aten.lift_fresh.default  # of `torch.tensor` and `torch.from_numpy`
_REINTERPRET = torch.ops.aten.view.dtype
_PLAIN = (Tensor, torch.nn.Parameter)
_BUILT_IN = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")


@functools.cache
def is_narrower(dtype: torch.dtype, precision: Precision) -> bool:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return is_inexact and torch.finfo(dtype).eps > epsilon(precision)


def storage_address(tensor: Tensor) -> int:
    """The address of a plain tensor's storage. It is 0 for any other kind, which is left alone."""
    if type(tensor) not in _PLAIN:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor has none, nor have autograd's symbolic zeros
        return 0


class Widening(TorchDispatchMode):
    """Widens the low-precision dtypes and tensors among each operator's arguments.

    A tensor that the code captures, such as a buffer, gets a widened copy of its whole storage. Its
    views therefore still alias each other, and in-place writes keep every digit.
    """

    supports_higher_order_operators = True

    def __init__(self, mode: Mode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = mode
        self._is_import = False
        self.in_operator = False  # calls made inside an operator are not the code under test
        self._computed: set[int] = set()  # the storages of the inputs and of all results
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # a whole storage, and its widened copy

    @contextmanager
    def active(self, given: Iterable[Tensor]) -> Iterator[None]:
        self._computed.update(map(storage_address, given))
        # Under a dispatch mode `torch.compile` would skip a function, and go on skipping it.
        with torch.compiler.set_stance("force_eager"), _FunctionHooks(self), self:
            yield

    def finish(self, results: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
        """Clone the outputs, so that a captured tensor is read from its widened copy."""
        return {
            path: leaf.clone() if isinstance(leaf, Tensor) else leaf
            for path, leaf in results.items()
        }

    def wide(self, dtype: torch.dtype) -> torch.dtype:
        target = self._mode.widen
        if target is None or not is_narrower(dtype, target):
            return dtype
        return torch.complex128 if dtype.is_complex else getattr(torch, target.name)

    def on_export(self, name: str) -> None:
        """Called when a tensor's memory is passed to code outside torch."""

    def on_constant(self, constant: Tensor | float) -> None:
        """Called when an operator is given a number, or a tensor that no operator computed."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.in_operator, self._is_import = True, op is _IMPORT
        try:
            return self._dispatch(op, args, kwargs or {})
        finally:
            self.in_operator = False

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_import:  # its address may be that of a freed result
            self._computed.discard(storage_address(args[0]))
            self._copies.pop(storage_address(args[0]), None)
        elif op is _REINTERPRET and self._mode.widen is not None:
            if args[0].is_floating_point() and args[0].dtype.itemsize != args[1].itemsize:
                raise TypeError("it reads the bits of a float")
            return op(*args)
        options = kwargs and {name: self._replace(value) for name, value in kwargs.items()}
        result = self._run(op, [self._replace(arg) for arg in args], options)
        for tensor in tensors_in([result]):
            self._computed.add(storage_address(tensor))
        if (
            self._copies
            and self._mode.perturb is None
            and hasattr(op, "_schema")
            and op._schema.is_mutable
        ):
            self._write_back(op, args, kwargs)
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_built_in(op) or not (kernel := _kernel_of(op, args)):
            return op(*args, **kwargs)
        with _FunctionHooks(self), self:  # a custom operator is often written in torch itself
            self.in_operator = False
            result = kernel[0].call_boxed(kernel[1], *args, **kwargs)
        self.in_operator = True
        return result

    def _replace(self, value: Any) -> Any:
        kind = type(value)
        if kind is int:
            return value
        if isinstance(value, Tensor):
            return self._widen_tensor(value)
        if kind is list or kind is tuple:
            return kind(map(self._replace, value))
        if kind is torch.dtype:
            return self.wide(value)
        if kind is float and not value.is_integer():
            self.on_constant(value)
            return float(self._mode.perturb(np.array(value))) if self._mode.perturb else value
        return value

    def _widen_tensor(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            return tensor
        address = storage_address(tensor)
        if not address or tensor.is_conj():
            return tensor.to(self.wide(dtype))
        if address not in self._copies:
            is_constant = address not in self._computed
            if is_constant:
                self.on_constant(tensor)
            perturb = self._mode.perturb if is_constant else None
            if self.wide(dtype) == dtype and perturb is None:
                return tensor
            whole = tensor.detach().as_strided(
                (tensor.untyped_storage().nbytes() // dtype.itemsize,), (1,), 0
            )
            shaped = (
                whole.view(tensor.shape)
                if tensor.numel() == len(whole) and tensor.is_contiguous()
                else whole
            )
            values = whole if perturb is None else to_torch(perturb(to_numpy(shaped))).flatten()
            self._copies[address] = whole, values.to(whole.device, self.wide(dtype), copy=True)
            self._computed.add(storage_address(self._copies[address][1]))
        whole, widened = self._copies[address]
        if whole.dtype != dtype:  # the same memory, viewed as another type
            return tensor.to(self.wide(dtype))
        return widened.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _write_back(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Copy in-place writes back to the original, for code outside torch and for the next call."""
        changed = set(map(storage_address, mutated_arguments(op, args, kwargs)))
        for address, (whole, widened) in self._copies.items():
            if address in changed or storage_address(widened) in changed:
                whole.copy_(widened)


class _FunctionHooks(TorchFunctionMode):
    """Handles the calls that never reach the dispatcher."""

    def __init__(self, widening: Widening) -> None:
        self._widening = widening

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fn in _EXPORTS and not self._widening.in_operator:
            self._widening.on_export(fn.__name__)
        elif fn in _CONSTRUCTORS and kwargs.get("dtype") is not None:
            kwargs = kwargs | {"dtype": self._widening.wide(kwargs["dtype"])}
        return fn(*args, **kwargs)


@functools.cache
def is_built_in(op: Any) -> bool:
    return getattr(op, "namespace", None) in _BUILT_IN


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (tuple, list):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def mutated_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def _kernel_of(op: Any, args: Any) -> tuple[Any, Any] | None:
    """A custom operator's code for the device of its arguments, and the keys to call it with."""
    first = next(iter(tensors_in(args)), None)
    key = first is not None and getattr(torch.DispatchKey, first.device.type.upper(), None)
    if not key or not hasattr(op, "overloadpacket"):
        return None
    try:
        return torch.library.get_kernel(op, key), torch.DispatchKeySet(key)
    except RuntimeError:  # it has none of its own
        return None
