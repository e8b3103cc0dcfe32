"""Makes torch use a higher precision wherever code asks for a lower one, forward and backward."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity._backends.torch_dtypes import WrittenDtypes
from parity._backends.torch_equivalents import in_float64
from parity._backends.torch_tensors import storage_address, tensors_in, to_torch
from parity._core.arrays import FLOAT64, Array, Precision, epsilon, is_coarser, to_numpy
from parity._core.kernels import UNWRITTEN
from parity._core.pytrees import KeyPath
from parity._core.side import Mode
from parity._core.sources import HARNESS, location
from parity._frameworks import is_imported
from parity._frameworks.torch_internals import (
    CAST,
    TorchDispatchMode,
    pytree,
    schema_of,
    without_function_modes,
    without_modes,
)

if TYPE_CHECKING:
    from parity._backends.torch_program import Tracer

# These round their data before any operator is dispatched.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_IMPORT = torch.ops.aten.lift_fresh.default  # of `torch.tensor` and `torch.from_numpy`
_REINTERPRET = torch.ops.aten.view.dtype
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_DEEP_COPY: Any = Tensor.__deepcopy__
_HOST = torch.device("cpu")
_BUILT_IN = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")


@functools.cache
def is_narrower(dtype: torch.dtype, precision: Precision) -> bool:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return is_inexact and torch.finfo(dtype).eps > epsilon(precision)


class Target(NamedTuple):
    """What a pass needs besides its `Mode`.

    Attributes:
        default_float64: Whether to act as if that were torch's default dtype. Setting the real default
            would change it for every thread.
        on_host: Whether to run every operator on the CPU, for a device that has no float64.
        shows_written: Whether the code is shown the dtypes that it would have had without widening.
        compiles_kernels: Whether Triton's kernels run on the device, and not in the interpreter.
    """

    default_float64: bool = False
    on_host: bool = False
    shows_written: bool = False
    compiles_kernels: bool = False


class Widening(TorchDispatchMode):
    """Widens the low-precision dtypes and tensors among each operator's arguments.

    A tensor that the code captures, such as a buffer, gets a widened copy of its whole storage. Its
    views therefore still alias each other, and in-place writes keep every digit.

    Attributes:
        uses_default: Whether `default_float64` has changed the dtype of any result.
        lacks_kernel: Whether an operator had to be replaced by its equivalent in float64.
        makes_empty: Whether the code allocates memory without filling it. It gets NaN.
        written: The dtypes that the code is shown, if they are not the real ones.
        recorder: What records the operations inside a kernel, if anything does.
    """

    recorder: "Tracer | None" = None
    supports_higher_order_operators = True

    def __init__(self, mode: Mode, target: Target) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode, self.on_host = mode, target.on_host
        self.default_float64 = target.default_float64 and torch.get_default_dtype() != torch.float64
        self.uses_default = self.lacks_kernel = self.makes_empty = False
        self.written = WrittenDtypes() if target.shows_written and mode.widen is not None else None
        self._compiles_kernels = target.compiles_kernels
        self._is_import = False
        self.in_operator = False  # calls made inside an operator are not the code under test
        self._computed: set[int] = set()  # the storages of the inputs and of all results
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # a whole storage, and its widened copy

    @contextmanager
    def active(self, given: Iterable[Tensor]) -> Iterator[None]:
        self._computed.update(map(storage_address, given))
        # Under a dispatch mode `torch.compile` would skip a function, and go on skipping it.
        with torch.compiler.set_stance("force_eager"), self.kernels(), _FunctionHooks(self), self:
            yield

    def kernels(self) -> AbstractContextManager[None]:
        """While it is open, Triton's kernels are interpreted in this mode."""
        if self._compiles_kernels or not is_imported("triton"):
            return nullcontext()
        from parity._backends.triton_launching import interpreting

        return interpreting(self)

    def memory_of(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        """The tensor that a kernel is to use in place of its argument, and the dtype that it sees."""
        return self._widen_tensor(tensor), self.written[tensor] if self.written else tensor.dtype

    def rounds_to(self, precision: Precision) -> bool:
        """Whether a result of this precision is rounded, at the running line of a kernel."""
        widen, keeps = self._mode.widen, self._mode.keeps
        if widen is None or not is_coarser(precision, widen):
            return True
        if precision.itemsize == 1:
            return not self._mode.widens_float8
        return bool(keeps and precision.itemsize == 2 and keeps(location()))

    def number(self, value: float) -> float:
        if value.is_integer():
            return value
        self.on_constant(value)
        return float(self._mode.perturb(np.array(value))) if self._mode.perturb else value

    def recording_in(self, memory: Any) -> AbstractContextManager[None]:
        """Spans the programs of one launch."""
        return nullcontext()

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
        if dtype.itemsize == 1 and not self._mode.widens_float8:
            return dtype
        return torch.complex128 if dtype.is_complex else getattr(torch, target.name)

    def on_call(self, fn: Any, result: Any) -> None:
        """Called after the code calls a function of torch, or reads a tensor's attribute."""

    def on_launch(self, kernel: str, loops: Counter[str]) -> None:
        """Called after a kernel was interpreted."""

    def on_rounding(self, precision: Precision, name: str, exact: Array, rounded: Array) -> None:
        """Called when an operation in a kernel rounds its result."""

    def on_export(self, name: str) -> None:
        """Called when a tensor's memory is passed to code outside torch."""

    def on_constant(self, constant: Tensor | float) -> None:
        """Called when an operator is given a number, or a tensor that no operator computed."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.in_operator, self._is_import = True, op is _IMPORT
        try:
            # In a backward pass the function modes are still on, and would see each call made here.
            with without_function_modes() if is_built_in(op) else nullcontext():
                return self._dispatch(op, args, kwargs or {})
        finally:
            self.in_operator = False

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_import:  # its address may be that of a freed result
            self._computed.discard(storage_address(args[0]))
            self._copies.pop(storage_address(args[0]), None)
        elif op is _REINTERPRET and self._mode.widen is not None:
            if self.written and self.written[args[0]] == args[1]:
                return args[0].view(args[0].shape)
            if args[0].is_floating_point() and args[0].dtype.itemsize != args[1].itemsize:
                raise TypeError("it reads the bits of a float")
            return op(*args)
        written = self.written and self.written.of_result(args, kwargs)
        options = kwargs and {name: self._replace(value) for name, value in kwargs.items()}
        args = [self._replace(arg) for arg in args]
        if self.default_float64 and is_built_in(op):
            args, options = self._with_float64_default(op, args, options)
        result = self._run(op, args, options)
        for tensor in tensors_in([result]):
            self._computed.add(storage_address(tensor))
        if (
            self.makes_empty
            and op.__name__.partition(".")[0] in _EMPTY
            and result.is_floating_point()
        ):
            self._run(torch.ops.aten.fill_.Scalar, [result, UNWRITTEN], {})
        if written:
            self._follow(op, args, result, written)
        if (
            self._copies
            and self._mode.perturb is None
            and getattr(schema_of(op), "is_mutable", False)
        ):
            self._write_back(op, args, options)
        return result

    def _follow(self, op: Any, args: Any, result: Any, dtype: torch.dtype) -> None:
        """Note the results' dtype as written, and round them to it if their line is to keep that."""
        assert self.written is not None
        operands, keeps = set(map(storage_address, tensors_in(args))), self._mode.keeps
        for tensor in tensors_in([result]):
            if self._is_import or storage_address(tensor) not in operands:
                self.written[tensor] = tensor.dtype if self._is_import else dtype
            is_narrow = self.written[tensor].itemsize == 2 and tensor.dtype == torch.float64
            if keeps and is_narrow and not getattr(op, "is_view", False) and keeps(location()):
                tensor.copy_(tensor.to(self.written[tensor]))

    def _with_float64_default(
        self, op: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Ask for float64 where an operator makes floats out of nothing, or out of integers."""
        if args and isinstance(args[0], Tensor) and args[0].dtype.is_floating_point:  # most calls
            return args, kwargs
        operands = tensors_in(args)
        has_dtype = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        if has_dtype or any(x.is_floating_point() or x.is_complex() for x in operands):
            return args, kwargs
        if op.is_view or schema_of(op).is_mutable or op.namespace != "aten":
            return args, kwargs
        if torch.Tag.nondeterministic_seeded in op.tags:  # a trial would draw from the generator
            is_integer = "randint" in str(op) or "randperm" in str(op) or operands
            made = [] if is_integer else [torch.get_default_dtype()]
        elif any(type(x) is float for x in args) and not operands:  # which may not fit in float32
            made = [torch.get_default_dtype()]
        else:
            made = [x.dtype for x in tensors_in([op(*args, **kwargs)])]
        if not any(is_narrower(dtype, FLOAT64) for dtype in made):
            return args, kwargs
        self.uses_default = True
        if not operands:
            wide = torch.complex128 if made[0].is_complex else torch.float64
            return args, kwargs | {"dtype": wide}

        def cast(x: Tensor) -> Any:
            result = self._run(CAST, [x], {"dtype": torch.float64})
            self._computed.add(storage_address(result))
            return result

        return [cast(x) if isinstance(x, Tensor) else x for x in args], kwargs

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (equivalent := in_float64(op, args)) is not op:
            self.lacks_kernel = True
            return equivalent(*args, **kwargs)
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
        if kind is torch.device and self.on_host and value.type != "meta":
            return _HOST
        if kind is torch.dtype:
            return self.wide(value)
        return self.number(value) if kind is float else value

    def _widen_tensor(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        device = _HOST if self.on_host and not tensor.is_meta else tensor.device
        if not (dtype.is_floating_point or dtype.is_complex):
            return tensor.to(device) if self.on_host else tensor
        address = storage_address(tensor)
        if not address or tensor.is_conj():
            return tensor.to(device).to(self.wide(dtype))
        if address not in self._copies:
            is_constant = address not in self._computed
            if is_constant:
                self.on_constant(tensor)
            perturb = self._mode.perturb if is_constant else None
            if self.wide(dtype) == dtype and perturb is None and device == tensor.device:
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
            self._copies[address] = whole, values.to(device).to(self.wide(dtype), copy=True)
            self._computed.add(storage_address(self._copies[address][1]))
            if self.written:
                self.written[self._copies[address][1]] = dtype
        whole, widened = self._copies[address]
        if whole.dtype != dtype:  # the same memory, viewed as another type
            return tensor.to(device).to(self.wide(dtype))
        return widened.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _write_back(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Copy in-place writes back to the original, for code outside torch and for the next call."""
        changed = set(map(storage_address, mutated_arguments(op, args, kwargs)))
        for address, (whole, widened) in self._copies.items():
            if address in changed or storage_address(widened) in changed:
                whole.copy_(widened.to(whole.dtype))


class _FunctionHooks(TorchFunctionMode):
    """Handles the calls that never reach the dispatcher."""

    def __init__(self, widening: Widening) -> None:
        self._widening = widening

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        widening = self._widening
        if widening.in_operator:
            return self._call(fn, args, kwargs or {})
        if fn is _DEEP_COPY:  # it copies a storage, whose type must stay as it is
            with without_modes():
                return fn(*args)
        widening.makes_empty |= getattr(fn, "__name__", "") in _EMPTY
        if written := widening.written:
            if fn == _DTYPE and not _is_called_by_the_harness():
                return written[args[0]]
            if fn in (Tensor.type_as, Tensor.to) and args[1:] and isinstance(args[1], Tensor):
                fn, args = Tensor.to, (args[0], args[1].device, written[args[1]], *args[2:])
        result = self._call(fn, args, kwargs or {})
        if written and fn in _CONSTRUCTORS and not tensors_in(args[-1:]):
            is_python = args and not isinstance(args[-1], np.ndarray)
            default = torch.get_default_dtype() if is_python else result.dtype
            written[result] = (kwargs or {}).get("dtype") or default
        widening.on_call(fn, result)
        return result

    def _call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if fn in _CONSTRUCTORS and self._widening.on_host:
            kwargs = kwargs | {"device": _HOST}
        if fn in _EXPORTS and not self._widening.in_operator:
            self._widening.on_export(fn.__name__)
        elif fn in _CONSTRUCTORS and kwargs.get("dtype") is not None:
            kwargs = kwargs | {"dtype": self._widening.wide(kwargs["dtype"])}
        elif fn in _CONSTRUCTORS and fn is not Tensor.new_tensor and self._widening.default_float64:
            data = args[0] if args else next(kwargs[k] for k in ("data", "obj") if k in kwargs)
            kinds = {type(x) for x in pytree.tree_leaves(data)}
            if kinds <= {bool, int, float, complex} and kinds & {float, complex}:
                self._widening.uses_default = True
                kwargs = kwargs | {"dtype": torch.complex128 if complex in kinds else torch.float64}
        return fn(*args, **kwargs)


def _is_called_by_the_harness() -> bool:
    frame = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is None or frame.f_code.co_filename.startswith(HARNESS)


@functools.cache
def is_built_in(op: Any) -> bool:
    return getattr(op, "namespace", None) in _BUILT_IN


def mutated_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(schema_of(op).arguments)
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
