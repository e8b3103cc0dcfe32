"""Runs a torch function for the harness."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from parity._backends.torch_inspection import Inspector
from parity._backends.torch_program import Tracer
from parity._backends.torch_tensors import non_contiguous, to_torch, with_strides, writable
from parity._backends.torch_widening import Widening
from parity._core.arrays import FLOAT64, Array, to_numpy
from parity._core.inputs import Inputs
from parity._core.program import Program
from parity._core.pytrees import KeyPath
from parity._core.side import (
    UNCHANGED,
    Cotangents,
    DifferentiableSide,
    Evaluation,
    Inspection,
    Mode,
    export_outputs,
    stack_passes,
)

Tensors = Mapping[KeyPath, Tensor]


@dataclass
class TorchSide(DifferentiableSide):
    framework = "torch"

    device: str = "cpu"

    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        return self._evaluate(inputs, cotangents, None if mode is UNCHANGED else Widening(mode))

    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        inspector = Inspector(mode, inputs.precision)
        inspector.found.evaluation = self._evaluate(inputs, cotangents, inspector)
        if not inputs.variables:  # then no output has a gradient
            inspector.found.detached = inspector.found.non_differentiable = frozenset()
        return inspector.found

    def program(
        self,
        inputs: Inputs,
        mode: Mode,
        cotangents: Mapping[KeyPath, Array] | None = None,
        scope: Callable[[], Any] = lambda: None,
    ) -> Program:
        tracer = Tracer(mode, scope, has_backward=bool(cotangents))
        program, seeds = tracer.program, cotangents or {}
        with _defaults_for(inputs, self.device):
            tensors = {path: self._tensor(inputs.array(path)) for path in inputs.stored}
            upstream = {path: self._tensor(array.copy()) for path, array in seeds.items()}
            program.inputs = {path: tracer.add_input(x) for path, x in tensors.items()}
            program.cotangents = {path: tracer.add_input(x) for path, x in upstream.items()}
            variables = {path: tensors[path].requires_grad_() for path in inputs.variables}
            results = self._call(inputs, tensors | _writable(variables), tracer)
            export_outputs({p: x for p, x in results.items() if not isinstance(x, Tensor)})
            program.outputs = {p: tracer.read(torch.as_tensor(x)) for p, x in results.items()}
            if seeds:
                with _under_mode(tracer, upstream):
                    gradients = _gradients(results, variables, upstream, create_graph=False)
                program.gradients = {path: tracer.read(x) for path, x in gradients.items()}
        return program

    def may_use_tf32(self) -> bool:
        return self.device != "cpu"

    def eager(self) -> "TorchSide":
        def fn(*args: Any) -> Any:
            with torch.compiler.set_stance("force_eager"):
                return self._private_fn()(*args)

        return replace(self, fn=fn, name=f"{self.name} run eagerly")

    def pullback(
        self, inputs: Inputs, arrays: Tensors, cotangent: Tensors
    ) -> dict[KeyPath, Tensor]:
        variables = {path: arrays[path] for path in inputs.variables}
        results = self._call(
            inputs, {path: tensor.clone() for path, tensor in arrays.items()}, None
        )
        return _gradients(results, variables, cotangent, create_graph=True)

    def pushforward(
        self, inputs: Inputs, tangents: Mapping[KeyPath, Array], mode: Mode
    ) -> dict[KeyPath, Array]:
        with _defaults_for(inputs, self.device), forward_ad.dual_level():
            tensors = {path: self._tensor(inputs.array(path)) for path in inputs.stored}
            seeds = {
                path: self._tensor(array.copy()).to(tensors[path])
                for path, array in tangents.items()
            }
            duals = {
                path: forward_ad.make_dual(tensors[path], seed) for path, seed in seeds.items()
            }
            widening = None if mode is UNCHANGED else Widening(mode)
            results = self._call(inputs, tensors | duals, widening)
            output_tangents = {
                path: forward_ad.unpack_dual(leaf).tangent
                for path, leaf in results.items()
                if isinstance(leaf, Tensor)
            }
            return {
                path: to_numpy(tangent)
                for path, tangent in output_tangents.items()
                if tangent is not None
            }

    def _evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None, widening: Widening | None
    ) -> Evaluation:
        with _defaults_for(inputs, self.device):
            inputs, variables, results = self._forward(inputs, widening)
            outputs = export_outputs(results)
            if cotangents is None or not variables:
                return Evaluation(outputs, {})
            passes = []
            drawn = self._draw(outputs, cotangents)
            is_single_use = len(drawn) > 1 and _has_custom_backward(results)
            for number, cotangent in enumerate(drawn, 1):
                if is_single_use and number > 1:
                    _, variables, results = self._forward(inputs, widening)
                seeds = {p: self._tensor(array.copy()) for p, array in cotangent.items()}
                # The first of several is contiguous, and the others are not.
                if (number > 1 or len(drawn) == 1) and not self.contiguous:
                    seeds = {p: non_contiguous(s, transposed=number > 2) for p, s in seeds.items()}
                with _under_mode(widening, seeds):
                    gradients = _gradients(results, variables, seeds, create_graph=False)
                # A backward pass may return the same buffer every time.
                copy = len(drawn) > 1
                passes.append({path: to_numpy(grad, copy=copy) for path, grad in gradients.items()})
        return Evaluation(outputs, stack_passes(passes))

    def _forward(
        self, inputs: Inputs, widening: Widening | None
    ) -> tuple[Inputs, Tensors, dict[KeyPath, Any]]:
        tensors = {path: self._input(inputs, path) for path in inputs.stored}
        variables = {path: tensors[path].requires_grad_() for path in inputs.variables}
        try:
            results = self._call(inputs, tensors | _writable(variables), widening)
        except RuntimeError:
            # A NumPy array's strides say nothing about the tensors that the code gets in real use.
            kept = {path: strides for path, strides in inputs.strides.items() if strides.from_torch}
            if len(kept) == len(inputs.strides):
                raise
            return self._forward(replace(inputs, strides=kept), widening)
        return inputs, variables, results

    def _input(self, inputs: Inputs, path: KeyPath) -> Tensor:
        tensor, strides = self._tensor(inputs.array(path)), inputs.strides.get(path)
        if strides is None or strides.shape != tensor.shape or self.contiguous:
            return tensor
        return with_strides(tensor, strides.steps)

    def _tensor(self, array: Array) -> Tensor:
        return to_torch(array).to(self.device)

    def _private_fn(self) -> Callable[..., Any]:
        """Copy a module, so that the call does not change its running statistics."""
        is_module = isinstance(self.fn, torch.nn.Module)
        return copy.deepcopy(self.fn).to(self.device) if is_module else self.fn  # type: ignore[attr-defined]

    def _call(
        self, inputs: Inputs, tensors: Tensors, widening: Widening | None
    ) -> dict[KeyPath, Any]:
        fn = self._private_fn()
        with _under_mode(widening, tensors):
            results = self._outputs(fn(*inputs.arguments(tensors)))
            return results if widening is None else widening.finish(results)


def _writable(variables: Tensors) -> dict[KeyPath, Tensor]:
    return {path: writable(tensor) for path, tensor in variables.items()}


def _has_custom_backward(results: Mapping[KeyPath, Any]) -> bool:
    """A custom backward pass may overwrite its saved tensors, as fused kernels do to save memory."""
    pending = [getattr(leaf, "grad_fn", None) for leaf in results.values()]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction) and type(node).__name__ != "_WritableBackward":
            return True
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
    return False


def _under_mode(widening: Widening | None, given: Tensors) -> AbstractContextManager[None]:
    return nullcontext() if widening is None else widening.active(given.values())


def _gradients(
    results: Mapping[KeyPath, Any], variables: Tensors, seeds: Tensors, *, create_graph: bool
) -> dict[KeyPath, Tensor]:
    differentiable = [path for path in seeds if getattr(results[path], "requires_grad", False)]
    gradients: Any = [None] * len(variables)
    if differentiable:
        # Given edges and no tensors, `grad` leaves a function mode on for the backward pass.
        edges: Any = [get_gradient_edge(results[path]) for path in differentiable]
        gradients = torch.autograd.grad(
            edges,
            [get_gradient_edge(tensor) for tensor in variables.values()],
            [seeds[path].to(results[path]) for path in differentiable],
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    return {
        path: torch.zeros_like(tensor) if gradient is None else gradient
        for (path, tensor), gradient in zip(variables.items(), gradients, strict=True)
    }


@contextmanager
def _defaults_for(inputs: Inputs, device: str) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if inputs.precision == FLOAT64 else torch.float32)
    try:
        on_device = nullcontext() if device == "cpu" else torch.device(device)
        jax = sys.modules.get("jax")  # for a JAX function behind `as_torch`
        x64 = jax.enable_x64(True) if jax and inputs.precision == FLOAT64 else nullcontext()
        with on_device, x64, torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(previous)
