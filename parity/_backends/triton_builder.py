"""The operations of a Triton kernel, in NumPy. It extends Triton's own interpreter.

Every float is held in float64 and keeps the type that the kernel gives it. To run as written, each
result is rounded to that type, which also gives bfloat16 a right arithmetic. To widen, it is not.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special
import triton.language as tl

from parity._backends.torch_widening import Widening
from parity._backends.triton_memory import Access, Memory, Storage
from parity._core.arrays import FLOAT32, FLOAT64, Array
from parity._core.conventions import BASE_TWO_CONSTANTS, OTHER_CONSTANTS
from parity._core.kernels import UninterpretableError
from parity._core.program import Frame, Kind, Node
from parity._frameworks.triton_internals import (
    InterpreterBuilder,
    InterpreterOptions,
    TensorHandle,
)

FLOATS = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_ATOMICS: dict[str, np.ufunc | None] = {"ADD": np.add, "FADD": np.add, "XCHG": None}
_ATOMICS |= {"MAX": np.maximum, "UMAX": np.maximum, "MIN": np.minimum, "UMIN": np.minimum}
_ATOMICS |= {"AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor}
_MOVES = (np.maximum, np.minimum, np.fmax, np.fmin, np.where, np.clip)


class Value(TensorHandle):  # type: ignore[misc]
    """`node` is its place in a recording, if it depends on memory."""

    def __init__(self, data: Array, dtype: tl.dtype, node: Node | None = None) -> None:
        self.data, self.dtype, self.attr, self.node = data, dtype, dict[str, Any](), node


class Builder(InterpreterBuilder):  # type: ignore[misc]
    """Runs the operations of one launch.

    Args:
        host: The pass that launched the kernel. It decides what is rounded, and may record.
        stack: Gives the calls that lead to the running operation.
    """

    def __init__(self, host: Widening, stack: Callable[[], list[Frame]]) -> None:
        super().__init__()
        self.options = InterpreterOptions(sanitize_overflow=False)
        self._host, self._stack = host, stack
        self.memory = Memory(stack, tracks_accesses=host.recorder is not None)

    def apply(
        self,
        name: str,
        kind: Kind,
        function: Callable[..., Any],
        operands: Sequence[Any],
        dtype: tl.dtype,
    ) -> Value:
        """Every operation on values goes through here. A comparison's `dtype` is its operands'."""
        dtype, compute = dtype.scalar, function
        data = function(*(operand.data for operand in operands))
        if data.dtype == bool:
            dtype = tl.int1
        elif kind == "arithmetic" and dtype.name in FLOATS:
            if (precision := numpy_type(dtype)) != FLOAT64 and self._host.rounds_to(precision):
                self._host.on_rounding(precision, name, data, rounded := _rounded(data, precision))
                compute, data = lambda *arrays: _rounded(function(*arrays), precision), rounded
        elif dtype.is_int():
            data = data.astype(numpy_type(dtype), copy=False)
        is_recorded = self._host.recorder and any(getattr(x, "node", None) for x in operands)
        node = self._record(name, kind, compute, operands, data.shape) if is_recorded else None
        return Value(data, dtype, node)

    def number(self, value: float, dtype: tl.dtype) -> Value:
        exact = Value(np.array([self._meant(float(value))]), tl.float64)
        return self.cast_impl(exact, dtype)

    def get_bf16(self, value: float) -> Value:
        return self.number(value, tl.bfloat16)

    def get_fp16(self, value: float) -> Value:
        return self.number(value, tl.float16)

    def get_fp32(self, value: float) -> Value:
        return self.number(value, tl.float32)

    def get_fp64(self, value: float) -> Value:
        return self.number(value, tl.float64)

    def get_null_value(self, dtype: tl.dtype) -> Value:
        return Value(np.zeros(1, _held_as(dtype.scalar)), dtype)

    def cast_impl(self, x: Any, dtype: tl.dtype) -> Value:
        target, source = dtype.scalar, x.dtype.scalar
        is_exact = source.is_floating() and source.primitive_bitwidth < target.primitive_bitwidth
        kind: Kind = "view" if is_exact and target.is_floating() else "arithmetic"
        return self.apply("a cast", kind, lambda data: data.astype(_held_as(target)), [x], target)

    def create_fp_to_fp(self, x: Any, dtype: tl.dtype, rounding: Any) -> Value:
        if dtype.scalar.is_fp8() and "RTZ" in str(rounding):
            raise UninterpretableError("it rounds towards zero to an 8-bit float")
        return self.cast_impl(x, dtype)

    def create_bitcast(self, x: Any, dtype: tl.dtype) -> Value:
        source, target = numpy_type(x.dtype.scalar), numpy_type(dtype.scalar)
        if x.dtype.scalar.name in FLOATS:  # bits exist only once it is rounded
            self._host.on_rounding(source, "a bitcast", x.data, _rounded(x.data, source))

        def reinterpret(data: Array) -> Array:
            return data.astype(source).view(target).astype(_held_as(dtype.scalar))

        return self.apply("bitcast", "move", reinterpret, [x], dtype)

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    def unary_op(self, x: Any, op: Any) -> Value:
        return self.apply(op.__name__, "arithmetic", op, [x], x.dtype)

    def binary_op(self, x: Any, y: Any, op: Any) -> Value:
        return self.apply(
            op.__name__, "move" if op in _MOVES else "arithmetic", op, [x, y], x.dtype
        )

    def ternary_op(self, x: Any, y: Any, z: Any, op: Any) -> Value:
        return self.apply(op.__name__, "move", op, [x, y, z], z.dtype)

    def create_maxnumf(self, x: Any, y: Any) -> Value:
        return self.binary_op(x, y, np.fmax)

    def create_minnumf(self, x: Any, y: Any) -> Value:
        return self.binary_op(x, y, np.fmin)

    def create_fabs(self, x: Any) -> Value:
        return self.unary_op(x, np.abs)

    def create_erf(self, x: Any) -> Value:
        return self.unary_op(x, scipy.special.erf)

    def create_rsqrt(self, x: Any) -> Value:
        return self.apply("rsqrt", "arithmetic", lambda data: 1 / np.sqrt(data), [x], x.dtype)

    def create_fma(self, *operands: Any) -> Value:
        return self.apply(
            "fma", "arithmetic", lambda x, y, z: x * y + z, operands, operands[2].dtype
        )

    def create_dot(self, a: Any, b: Any, total: Any, *_: Any) -> Value:
        def product(x: Array, y: Array) -> Array:
            return np.matmul(x, y, dtype=total.data.dtype)  # type: ignore[no-any-return]

        result = self.apply("dot", "arithmetic", product, [a, b], total.dtype)
        return self.binary_op(total, result, np.add) if total.data.any() else result

    def view(self, name: str, function: Callable[[Array], Array], x: Any) -> Value:
        return self.apply(name, "view", function, [x], x.dtype)

    def create_reshape(self, x: Any, shape: Sequence[int], _: bool) -> Value:
        return self.view("reshape", lambda data: data.reshape(shape), x)

    def create_trans(self, x: Any, order: Sequence[int]) -> Value:
        return self.view("trans", lambda data: data.transpose(order), x)

    def create_expand_dims(self, x: Any, axis: int) -> Value:
        return self.view("expand_dims", lambda data: np.expand_dims(data, axis), x)

    def create_broadcast(self, x: Any, shape: Sequence[int]) -> Value:
        return self.view("broadcast", lambda data: np.broadcast_to(data, shape), x)

    def create_splat(self, block: Any, x: Any) -> Value:
        return self.view("broadcast", lambda data: np.full(block.shape, data.flat[0]), x)

    def create_unsplat(self, x: Any) -> Value:
        return self.view("reshape", np.ravel, x)

    def create_split(self, x: Any) -> tuple[Value, ...]:
        return tuple(self.view("split", operator.itemgetter((..., at)), x) for at in (0, 1))

    def create_cat(self, x: Any, y: Any) -> Value:
        return self.apply("cat", "move", lambda *parts: np.concatenate(parts), [x, y], x.dtype)

    def create_join(self, x: Any, y: Any) -> Value:
        return self.apply("join", "move", lambda *parts: np.stack(parts, -1), [x, y], x.dtype)

    def create_gather(self, x: Any, index: Any, axis: int) -> Value:
        return self.apply(
            "gather", "move", partial(np.take_along_axis, axis=axis), [x, index], x.dtype
        )

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Value:
        dtype = pointers.get_element_ty()
        # Triton leaves a masked lane undefined, and its GPU code gives 0.
        fill = np.zeros(()) if other is None else other.data
        fill = np.broadcast_to(fill.astype(_held_as(dtype)), pointers.data.shape)
        result = Value(fill, dtype, getattr(other, "node", None))
        for access in self._accesses("load", pointers, mask):
            operands: list[Any] = [access.buffer.storage, result]
            node = self._record("load", "move", access.read, operands, fill.shape)
            result = Value(access.read(access.buffer.values, result.data), dtype, node)
        return result

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self._write(pointers, values, mask, None)

    def create_atomic_rmw(self, op: Any, pointers: Any, values: Any, mask: Any, *_: Any) -> Value:
        return self.atomic(_ATOMICS[op.name], pointers, values, mask)

    def atomic(self, combine: np.ufunc | None, pointers: Any, values: Any, mask: Any) -> Value:
        """Returns what each lane found, as if the lanes took turns."""
        before = self.create_masked_load(pointers, mask, None)
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if values.dtype.is_floating() or len(np.unique(active)) == len(active):
            self._write(pointers, values, mask, combine)
            return before
        for lane in map(tuple, np.argwhere(np.broadcast_to(mask.data, pointers.data.shape))):
            one = [Value(np.array([x.data[lane]]), x.dtype) for x in (pointers, values)]
            before.data[lane] = self.atomic(combine, one[0], one[1], self.get_int1(True)).data[0]
        return Value(before.data, before.dtype)

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> Value:
        before = self.create_masked_load(pointers, self.get_int1(True), None)
        self._write(pointers, values, Value(before.data == expected.data, tl.int1), None)
        return before

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise AssertionError(message)

    def create_print(self, *_: Any) -> None:
        """A check runs the kernel many times."""

    def create_inline_asm(self, *_: Any) -> None:
        raise UninterpretableError("it has inline assembly")

    def create_extern_elementwise(self, *arguments: Any) -> None:
        raise UninterpretableError(f"it calls the external function {arguments[2]}")

    def create_dot_scaled(self, *_: Any) -> None:
        raise UninterpretableError("it calls dot_scaled")

    def _write(self, pointers: Any, values: Any, mask: Any, combine: np.ufunc | None) -> None:
        for access in self._accesses("store", pointers, mask):
            storage = access.buffer.storage
            replay = partial(_write_to_a_copy, access, combine)
            name, kind = ("store", "move") if combine is None else ("atomic", "arithmetic")
            storage.node = self._record(name, kind, replay, [storage, values], storage.host.shape)  # type: ignore[arg-type]
            access.write(access.buffer.values, values.data, combine)
            storage.is_written = True

    def _accesses(self, operation: str, pointers: Any, mask: Any) -> list[Access]:
        dtype = numpy_type(pointers.get_element_ty())
        return list(self.memory.locate(operation, pointers.data, mask.data, dtype))

    def _record(
        self,
        name: str,
        kind: Kind,
        compute: Callable[..., Array],
        operands: Sequence[Value | Storage],
        shape: Sequence[int],
    ) -> Node | None:
        if (recorder := self._host.recorder) is None:
            return None
        nodes = [
            recorder.program.constant(x.data) if getattr(x, "node", None) is None else x.node  # type: ignore[union-attr]
            for x in operands
        ]
        return recorder.add_in_kernel(name, kind, compute, nodes, shape, self._stack())  # type: ignore[arg-type]

    def _meant(self, value: float) -> float:
        """A kernel's literals are float32, so their authors seldom write out more digits."""
        if self._host.rounds_to(FLOAT32) or not math.isfinite(value):
            return value
        if (known := _known_constant(abs(value))) in BASE_TWO_CONSTANTS:
            return math.copysign(known, value)
        # The other side may have the same few digits, so these count as rounded.
        short = float(np.float32(value)) if known not in (0, abs(value)) else value
        return value + (self._host.number(short) - short)


def numpy_type(dtype: tl.dtype) -> np.dtype[Any]:
    """The type of its elements in a GPU's memory."""
    if dtype.is_floating() and dtype.name not in FLOATS:
        raise UninterpretableError(f"it uses {dtype.name}")
    return _named("uint64" if dtype.is_ptr() else "bool" if dtype.is_bool() else dtype.name)


@functools.cache
def _named(name: str) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(FLOATS.get(name, name))
    return found


def _held_as(dtype: tl.dtype) -> np.dtype[Any]:
    return FLOAT64 if dtype.is_floating() else numpy_type(dtype)


def _rounded(data: Array, precision: np.dtype[Any]) -> Array:
    if precision.itemsize == 1:  # a cast to 8 bits saturates
        top = float(ml_dtypes.finfo(precision).max)
        data = data.clip(-top, top)
    return data.astype(precision).astype(np.float64)


def _known_constant(value: float) -> float:
    known = (*BASE_TWO_CONSTANTS, *OTHER_CONSTANTS)
    return next((one for one in known if math.isclose(one, value, rel_tol=2**-23)), 0.0)


def _write_to_a_copy(access: Access, combine: Any, storage: Array, values: Array) -> Array:
    return access.write(storage.flatten(), values, combine)
