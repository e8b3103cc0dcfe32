"""Inspects the operators of a torch run for roundings, rounded constants and opaque code."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from parity._backends.torch_tensors import storage_address, tensors_in
from parity._backends.torch_widening import Target, Widening, is_built_in, is_narrower
from parity._core.arrays import Array, Precision, is_coarser, precision_named, to_numpy
from parity._core.pytrees import KeyPath
from parity._core.rounding import RoundedConstant, Rounding, rounded_to
from parity._core.side import Inspection, Mode
from parity._core.sources import location, user_frame
from parity._frameworks.torch_internals import ITEM, is_under_compile

_MIN_LOOP_CONDITIONS = 3
_CAST_METHODS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_CASTS = ("_to_copy", "copy_", "to", "type_as")


class Inspector(Widening):
    """Runs the code in `mode`, and records in `found` whatever is less precise than `precision`.

    Attributes:
        reads_dtype: Whether the code looks at a tensor's dtype, and so may branch on it.
        calls: The places in the code from which it called torch, other than to cast.
    """

    def __init__(self, mode: Mode, precision: Precision, target: Target) -> None:
        super().__init__(mode, target)
        self.found = Inspection()
        self._precision = precision
        self._seen: set[Any] = set()
        self._marked: set[int] = set()  # storages
        self._conditions: list[str] = []
        self.reads_dtype, self.calls = False, set[Any]()

    @contextmanager
    def active(self, given: Iterable[Tensor]) -> Iterator[None]:
        mark = FunctionCtx.mark_non_differentiable

        def record_and_mark(ctx: FunctionCtx, *outputs: Tensor) -> None:
            self._marked.update(filter(None, map(storage_address, outputs)))
            mark(ctx, *outputs)

        # After the call, a marked output looks the same as one that was detached by mistake.
        with (
            patch.object(FunctionCtx, "mark_non_differentiable", record_and_mark),
            super().active(given),
        ):
            yield

    def finish(self, results: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
        self.found.detached = frozenset(
            path
            for path, leaf in results.items()
            if isinstance(leaf, Tensor)
            and (leaf.is_floating_point() or leaf.is_complex())
            and not leaf.requires_grad
        )
        self.found.non_differentiable = frozenset(
            path for path in self.found.detached if storage_address(results[path]) in self._marked
        )
        return super().finish(results)

    def on_call(self, fn: Any, result: Any) -> None:
        name = getattr(fn, "__name__", "")
        if name == "__get__":
            self.reads_dtype |= isinstance(result, torch.dtype) and user_frame() is not None
        elif name not in _CAST_METHODS and (frame := user_frame()):
            self.calls.add((frame.f_code, frame.f_lasti))
        # torch itself gives no gradient to some of a function's results, such as a norm's statistics.
        if type(result) is tuple and any(x.requires_grad for x in tensors_in(result)):
            fixed = (x for x in tensors_in(result) if not x.requires_grad)
            self._marked.update(filter(None, map(storage_address, fixed)))

    def on_launch(self, kernel: str, loops: Counter[str]) -> None:
        self.found.kernels[kernel] = None
        self.found.loops |= loops
        self.found.is_narrow = True

    def on_rounding(self, precision: Precision, name: str, exact: Array, rounded: Array) -> None:
        is_new = precision.name not in self._seen and is_coarser(precision, self._precision)
        if is_new and not np.array_equal(exact, rounded, equal_nan=True):
            self._seen.add(precision.name)
            self.found.roundings.append(Rounding(precision, name + location()))

    def on_export(self, name: str) -> None:
        self.found.exports_memory |= name == "data_ptr"
        self.found.opaque = self.found.opaque or f"code outside torch, after {name}(){location()}"

    def on_constant(self, constant: Tensor | float) -> None:
        is_tensor = isinstance(constant, Tensor)
        if isinstance(constant, float) and math.frexp(constant)[0] * 2**24 % 1:
            return  # it has more digits than float32
        key = (
            (storage_address(constant), constant.shape)
            if isinstance(constant, Tensor)
            else constant
        )
        if key in self._seen and not self._is_import:
            return
        self._seen.add(key)
        values = _values(constant) if isinstance(constant, Tensor) else np.array(constant)
        # A result from outside torch is not a constant, and may hide more than one rounding.
        if self._is_import and self.found.opaque:
            self._record_opaque_result(values, self.found.opaque)
        elif (rounded := rounded_to(values)) is not None and is_coarser(rounded, self._precision):
            name = f"a table of shape {list(values.shape)}" if is_tensor else f"{constant:.9g}"
            self.found.constants.append(RoundedConstant(rounded, values, name + location()))
            self.found.is_narrow |= is_tensor

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is ITEM and args[0].dtype == torch.bool and not self.found.iterates:
            self._conditions.append(where := location())
            self.found.iterates = self._conditions[-16:].count(where) >= _MIN_LOOP_CONDITIONS
        self.found.is_compiled = self.found.is_compiled or is_under_compile()
        operands = tensors_in(args)
        narrow = self._narrow(operands)
        before = [tensor.clone() for tensor in narrow if self._is_suspect(tensor)]
        result = super()._run(op, args, kwargs)
        results = tensors_in([result])
        if self._marked:
            self._propagate_marks(operands, results)
        if narrow or self._narrow(results):
            self.found.is_narrow = True
            if is_built_in(op) and _may_round(op):
                for tensor in filter(self._is_suspect, results):
                    self._record_rounding(op.overloadpacket.__name__, tensor, before, operands)
        if not is_built_in(op):
            self.found.opaque = self.found.opaque or f"{op}{location()}"
            for tensor in filter(storage_address, results):
                self._record_opaque_result(_values(tensor), f"{op}{location()}")
        return result

    def _propagate_marks(self, operands: list[Tensor], results: list[Tensor]) -> None:
        """A result that is computed only from non-differentiable tensors is marked as one too."""
        sources = {storage_address(t) for t in operands if t.is_floating_point() or t.is_complex()}
        addresses = set(filter(None, map(storage_address, results)))
        if sources and sources <= self._marked:
            self._marked |= addresses
        else:
            self._marked -= addresses

    def _narrow(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if is_narrower(tensor.dtype, self._precision)]

    def _is_suspect(self, tensor: Tensor) -> bool:
        is_new = tensor.dtype not in self._seen and bool(storage_address(tensor))
        return is_new and is_narrower(tensor.dtype, self._precision)

    def _record_rounding(
        self, name: str, result: Tensor, before: list[Tensor], operands: list[Tensor]
    ) -> None:
        """Integers and copied values are exact, so a float32 mask or table does not count as rounding."""
        values = _values(result).astype(complex)
        if is_cast := name in _CASTS:
            source = _values(operands[name == "copy_"]).astype(complex)
            rounds = (np.isfinite(source) & (values != source)).any()
            rounds |= bool((values != values.round()).any()) and not before
        else:
            non_integral = values[np.isfinite(values) & (values != values.round())]
            for operand in before:
                non_integral = non_integral[
                    ~np.isin(non_integral, _values(operand).astype(complex))
                ]
            rounds = non_integral.size > 0
        if rounds:
            self._seen.add(result.dtype)
            precision = precision_named(str(result.dtype).removeprefix("torch."))
            self.found.roundings.append(
                Rounding(precision, ("a cast" if is_cast else name) + location())
            )

    def _record_opaque_result(self, values: Array, operation: str) -> None:
        if (rounded := rounded_to(values, computed=True)) is not None:
            self.found.roundings.append(Rounding(rounded, operation))


def _may_round(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name in _CASTS or not (op.is_view or "empty" in name)


def _values(tensor: Tensor) -> Array:
    return to_numpy(
        tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    )
