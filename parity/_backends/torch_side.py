"""Runs a torch function for the harness."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # its documented import path

from parity._backends.device import current_device
from parity._core.arrays import BFLOAT16, FLOAT64, Array, precision_of, to_numpy
from parity._core.inputs import Inputs
from parity._core.pytrees import OUTPUT, KeyPath, leaves
from parity._core.side import (
    Cotangents,
    Evaluation,
    Narrowing,
    Side,
    draw_for,
    export_outputs,
    stack_passes,
)


class TorchSide(Side):
    def __init__(self, fn: Callable[..., Any], name: str, device: str | None = None) -> None:
        super().__init__(fn, name)
        self._device = device or current_device()

    def evaluate(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Evaluation:
        with _defaults_for(inputs, self._device):
            tensors = {
                path: to_torch(array).to(self._device) for path, array in inputs.arrays.items()
            }
            variables = {path: tensors[path].requires_grad_() for path in inputs.variables}
            results = self._call(inputs, tensors)
            outputs = export_outputs(results)
            if cotangents is None or not variables:
                return Evaluation(outputs, {})
            passes = []
            for cotangent in draw_for(outputs, cotangents):
                seeds = {path: to_torch(array) for path, array in cotangent.items()}
                gradients = _gradients(results, variables, seeds, create_graph=False)
                passes.append({path: to_numpy(grad) for path, grad in gradients.items()})
        return Evaluation(outputs, stack_passes(passes))

    def narrowings(self, inputs: Inputs, cotangents: Cotangents) -> list[Narrowing]:
        with _RoundingWatch() as watch:
            self.evaluate(inputs, cotangents)
        return list(watch.found.values())

    def pullback(
        self, inputs: Inputs, arrays: Mapping[KeyPath, Tensor], cotangent: Mapping[KeyPath, Tensor]
    ) -> dict[KeyPath, Tensor]:
        variables = {path: arrays[path] for path in inputs.variables}
        return _gradients(self._call(inputs, arrays), variables, cotangent, create_graph=True)

    def _call(self, inputs: Inputs, tensors: Mapping[KeyPath, Tensor]) -> dict[KeyPath, Any]:
        # Clones let the function work in place; a module's copy keeps its running statistics still.
        arguments = inputs.arguments({path: tensor.clone() for path, tensor in tensors.items()})
        fn = (
            copy.deepcopy(self.fn).to(self._device)
            if isinstance(self.fn, torch.nn.Module)
            else self.fn
        )
        return leaves(fn(*arguments), OUTPUT)


def to_torch(array: Array) -> Tensor:
    """A tensor that shares the array's memory where it can."""
    array = np.require(array, requirements=("C", "W"))
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _gradients(
    results: Mapping[KeyPath, Any],
    variables: Mapping[KeyPath, Tensor],
    seeds: Mapping[KeyPath, Tensor],
    *,
    create_graph: bool,
) -> dict[KeyPath, Tensor]:
    live = [path for path in seeds if getattr(results[path], "requires_grad", False)]
    if not live:
        return {path: torch.zeros_like(tensor) for path, tensor in variables.items()}
    gradients = torch.autograd.grad(
        [results[path] for path in live],
        list(variables.values()),
        [seeds[path].to(results[path]) for path in live],
        retain_graph=True,
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(variables, gradients, strict=True))


@contextmanager
def _defaults_for(inputs: Inputs, device: str) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if inputs.precision == FLOAT64 else torch.float32)
    try:
        placed = nullcontext() if device == "cpu" else torch.device(device)
        with placed, torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(previous)


class _RoundingWatch(TorchDispatchMode):
    """Notes the first operation to make up a new fraction in each dtype narrower than float64.

    Whole numbers and copied values are exact, so a float32 mask or table is no narrowing.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[torch.dtype, Narrowing] = {}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [tensor.clone() for tensor in _tensors(args) if self._is_suspect(tensor)]
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if op.is_view or "empty" in name:
            return result
        for tensor in filter(self._is_suspect, _tensors(result)):
            values = to_numpy(tensor)
            fractions = values[np.isfinite(values) & (values != values.round())].astype(complex)
            for operand in operands:
                fractions = fractions[~np.isin(fractions, to_numpy(operand).astype(complex))]
            if fractions.size:
                label = "a cast" if name in ("_to_copy", "copy_") else name
                self.found[tensor.dtype] = Narrowing(precision_of(values), label)
        return result

    def _is_suspect(self, tensor: Tensor) -> bool:
        narrow = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
        return tensor.dtype in narrow and tensor.dtype not in self.found


def _tensors(pytree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(pytree, OUTPUT).values() if isinstance(leaf, Tensor)]
