"""Runs a torch function for the harness."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from parity._backends.torch_autograd import REENTRANT, Tensors, custom_backwards, gradients_of
from parity._backends.torch_inspection import Inspector
from parity._backends.torch_program import Tracer
from parity._backends.torch_tensors import (
    non_contiguous,
    sparse_like,
    to_torch,
    with_strides,
    writable,
)
from parity._backends.torch_widening import Target, Widening
from parity._core.arrays import FLOAT64, Array, to_numpy
from parity._core.inputs import Inputs, Sparsity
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
from parity._frameworks import jax_in_float64
from parity._isolation.captured import restore_attributes
from parity._isolation.devices import device_for, has_float64, keeps_devices
from parity._isolation.streams import running_checked_code


class Pass(NamedTuple):
    """The forward and backward pass that is running. `cleanup` closes when both have ended."""

    is_float64: bool
    on_host: bool  # since its device has no float64
    cleanup: ExitStack


CURRENT_PASS: ContextVar[Pass] = ContextVar("pass")


@dataclass
class TorchSide(DifferentiableSide):
    """A torch function.

    Attributes:
        device: Where it runs.
        on_host: Whether it runs on the CPU instead. None means for float64, if the device has none.
        keeps_devices: Whether each input goes to the device that it came from instead.
        needs_mode: Whether it runs in float64 only under a dispatch mode, which is slower, as when it
            makes tensors of the default dtype. None until it is inspected.
        makes_empty: Whether it runs eagerly and allocates memory, which is then filled with NaN.
        dtypes: Those of the inputs in real use.
        shows_written: Whether it is shown those dtypes when it is widened. None until that is known.
        has_float64_path: Whether it runs other code if it is not.
        compiles_kernels: Whether Triton's kernels run on the device, and not in the interpreter.
    """

    framework = "torch"

    device: str = "cpu"
    on_host: bool | None = None
    keeps_devices: bool = False
    needs_mode: bool | None = None
    makes_empty: bool = False
    dtypes: Mapping[KeyPath, torch.dtype] = field(default_factory=dict)
    shows_written: bool | None = None
    has_float64_path: bool = False
    compiles_kernels: bool = False

    @classmethod
    def on(cls, device: str | None, fn: Callable[..., Any], name: str) -> "TorchSide":
        """With `device=None`, it runs where the user would expect."""
        device = device or device_for(fn, is_model=isinstance(fn, torch.nn.Module))
        return cls(fn, name, device=device, keeps_devices=device != "cpu" and keeps_devices())

    def warm_up(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Evaluation | None:
        empty = {path: np.empty(0, inputs.dtype(path)) for path in inputs.stored}
        self.dtypes = {path: to_torch(array).dtype for path, array in empty.items()}
        with running_checked_code(watches=True):
            given = inputs if cotangents else inputs.varying(())
            moving = Widening(UNCHANGED, Target(on_host=True)) if self._on_host(inputs) else None
            return self._evaluate(given, cotangents, moving)

    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        return self._evaluate(inputs, cotangents, self._widening(inputs, mode))

    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        is_narrowed = {torch.float32, torch.float16, torch.bfloat16} & {*self.dtypes.values()}
        if self.shows_written is None and is_narrowed and self._target(inputs).default_float64:
            inspector = self._first_inspection(inputs, cotangents, mode)
        else:
            inspector = self._inspection(inputs, cotangents, mode)
        self.makes_empty |= inspector.makes_empty and not inspector.found.is_compiled
        self.needs_mode = self.needs_mode or inspector.uses_default or inspector.lacks_kernel
        inspector.found.is_narrow |= bool(self.shows_written)
        # Compiled code that makes float32 tensors by default is judged like one that casts.
        inspector.found.is_narrow |= inspector.uses_default and inspector.found.is_compiled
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
        tracer = Tracer(mode, scope, self._target(inputs), has_backward=bool(cotangents))
        program, seeds = tracer.program, cotangents or {}
        with self._running(inputs):
            strides = {path: x for path, x in inputs.strides.items() if not inputs.has_weights}
            given = replace(inputs, strides=strides)
            tensors = {path: self._input(given, path) for path in inputs.stored}
            program.inputs = {path: tracer.add_input(x) for path, x in tensors.items()}
            variables = {path: tensors[path].requires_grad_() for path in inputs.variables}
            results = self._call(inputs, tensors | _writable(variables), tracer)
            export_outputs({p: x for p, x in results.items() if not isinstance(x, Tensor)})
            program.outputs = {p: tracer.read(torch.as_tensor(x)) for p, x in results.items()}
            if seeds:
                upstream = {path: self._seed(inputs, array) for path, array in seeds.items()}
                if custom_backwards(results) and not self.contiguous:  # as in `evaluate`
                    upstream = {p: non_contiguous(x, transposed=False) for p, x in upstream.items()}
                program.cotangents = {path: tracer.add_input(x) for path, x in upstream.items()}
                _show_like(tracer, upstream, results)
                with _under_mode(tracer, upstream):
                    gradients = gradients_of(results, variables, upstream, create_graph=False)
                program.gradients = {path: tracer.read(x) for path, x in gradients.items()}
        return program

    def accelerator(self) -> str:
        return "" if self.device == "cpu" or self.on_host else self.device

    def on_device_and_host(self) -> tuple["TorchSide", "TorchSide"] | None:
        if self.device == "cpu" or self.on_host is not None or has_float64(self.device):
            return None
        unchanged = partial(replace, self, may_widen=False)
        return unchanged(on_host=False), unchanged(on_host=True, name=f"{self.name} on the CPU")

    def eager(self) -> "TorchSide":
        def fn(*args: Any, **options: Any) -> Any:
            with torch.compiler.set_stance("force_eager"):
                return self._private_fn(CURRENT_PASS.get().on_host)(*args, **options)

        return replace(self, fn=fn, name=f"{self.name} run eagerly")

    def for_float64(self) -> "TorchSide | None":
        plain = replace(self, shows_written=False, name=f"{self.name} on float64")
        return plain if self.has_float64_path else None

    def with_compiled_kernels(self) -> "TorchSide | None":
        compiled = replace(
            self, may_widen=False, compiles_kernels=True, name=f"{self.name} compiled"
        )
        return compiled if self.device.startswith("cuda") else None

    def pullback(
        self, inputs: Inputs, arrays: Tensors, cotangent: Tensors
    ) -> dict[KeyPath, Tensor]:
        variables = {path: arrays[path] for path in inputs.variables}
        results = self._call(
            inputs, {path: tensor.clone() for path, tensor in arrays.items()}, None
        )
        return gradients_of(results, variables, cotangent, create_graph=True)

    def pushforward(
        self, inputs: Inputs, tangents: Mapping[KeyPath, Array], mode: Mode
    ) -> dict[KeyPath, Array]:
        with self._running(inputs), forward_ad.dual_level():
            tensors = {path: self._tensor(inputs, path) for path in inputs.stored}
            seeds = {
                path: self._seed(inputs, array).to(tensors[path])
                for path, array in tangents.items()
            }
            duals = {
                path: forward_ad.make_dual(tensors[path], seed) for path, seed in seeds.items()
            }
            results = self._call(inputs, tensors | duals, self._widening(inputs, mode))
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

    def _inspection(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspector:
        inspector = Inspector(mode, inputs.precision, self._target(inputs, mode))
        inspector.found.evaluation = self._evaluate(inputs, cotangents, inspector)
        return inspector

    def _first_inspection(
        self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode
    ) -> Inspector:
        """Also find out whether the code must be shown the dtypes of real use.

        That is not the default, since it would then take the limits of `finfo` for those too.
        """
        shown = replace(self, shows_written=True)
        try:
            plain = self._inspection(inputs, cotangents, mode)
        except Exception:
            if mode.widen is None:
                raise
            found, self.shows_written = shown._inspection(inputs, cotangents, mode), True
            return found
        self.shows_written = bool(plain.found.kernels)
        if plain.reads_dtype:
            once = cotangents and (lambda outputs: cotangents(outputs)[:1])
            with suppress(Exception):
                wide = Mode(widen=FLOAT64, widens_float8=self.widens_float8)
                other = shown._inspection(
                    inputs, once if plain.found.has_own_backward else None, wide
                )
                self.has_float64_path = not other.calls <= plain.calls
                self.shows_written = self.has_float64_path or bool(other.found.kernels)
                self.has_float64_path |= other.found.kernels.keys() > plain.found.kernels.keys()
        is_stale = self.shows_written and mode.widen is not None
        return self._inspection(inputs, cotangents, mode) if is_stale else plain

    def _show_dtypes(self, widening: Widening | None, tensors: Tensors) -> None:
        for path in self.dtypes.keys() & tensors.keys() if widening and widening.written else ():
            widening.written[tensors[path]] = self.dtypes[path]  # type: ignore[index,union-attr]

    def _sparse(self, array: Tensor, layout: Sparsity) -> Tensor:
        return sparse_like(array, layout)

    def _on_host(self, inputs: Inputs) -> bool:
        if self.on_host is not None:
            return self.on_host
        return (
            self.device != "cpu" and FLOAT64 in inputs.precisions and not has_float64(self.device)
        )

    def _target(self, inputs: Inputs, mode: Mode = UNCHANGED) -> Target:
        is_float64 = self.may_widen and inputs.precision == FLOAT64
        shows_written = is_float64 and bool(self.shows_written or mode.keeps)
        return Target(is_float64, self._on_host(inputs), shows_written, self.compiles_kernels)

    def _widening(self, inputs: Inputs, mode: Mode) -> Widening | None:
        target = self._target(inputs, mode)
        is_needed = (
            mode.widen is not None
            or mode.perturb
            or target.on_host
            or self.makes_empty
            or (target.default_float64 and self.needs_mode is not False)
        )
        return Widening(mode, target) if is_needed else None

    @contextmanager
    def _running(self, inputs: Inputs) -> Iterator[None]:
        is_float64 = inputs.precision == FLOAT64
        x64 = jax_in_float64() if is_float64 else nullcontext()  # for a function behind `as_torch`
        with x64, torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            stack.enter_context(running_checked_code())
            stack.enter_context(Widening(UNCHANGED, self._target(inputs)).kernels())
            stack.callback(restore_attributes)
            stack.callback(
                CURRENT_PASS.reset, CURRENT_PASS.set(Pass(is_float64, self._on_host(inputs), stack))
            )
            yield

    def _evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None, widening: Widening | None
    ) -> Evaluation:
        with self._running(inputs):
            inputs, tensors, results = self._forward(inputs, widening)
            outputs = export_outputs(results)
            found = widening.found if isinstance(widening, Inspector) else Inspection()
            is_watched = isinstance(widening, Inspector) and not inputs.has_weights
            found.written = inputs.changed(tensors) if is_watched else []
            if cotangents is None or not inputs.variables:
                return Evaluation(outputs, {})
            passes = []
            drawn = self._draw(outputs, cotangents)
            custom = custom_backwards(results)
            # torch documents that a reentrant checkpoint needs an input that is not frozen.
            found.has_own_backward = bool(custom) and REENTRANT not in custom
            for number, cotangent in enumerate(drawn, 1):
                if custom and number > 1:  # it may have used up its saved tensors
                    _, tensors, results = self._forward(inputs, widening)
                seeds = {p: self._seed(inputs, array) for p, array in cotangent.items()}
                # The first of several is contiguous, and the others are not.
                if (number > 1 or len(drawn) == 1) and not self.contiguous:
                    seeds = {p: non_contiguous(s, transposed=number > 2) for p, s in seeds.items()}
                variables = {path: tensors[path] for path in inputs.variables}
                _show_like(widening, seeds, results)
                with _under_mode(widening, seeds):
                    gradients = gradients_of(results, variables, seeds, create_graph=False)
                # A backward pass may return the same buffer every time.
                copy = len(drawn) > 1
                passes.append({path: to_numpy(grad, copy=copy) for path, grad in gradients.items()})
                if is_watched and number == 1:
                    found.overwritten = [
                        *(
                            f"its input {p.name}"
                            for p in inputs.changed(tensors)
                            if p not in found.written
                        ),
                        *(
                            f"the upstream gradient of {path.name}"
                            for path, seed in seeds.items()
                            if not np.array_equal(to_numpy(seed), cotangent[path])
                        ),
                    ]
        return Evaluation(outputs, stack_passes(passes))

    def _forward(
        self, inputs: Inputs, widening: Widening | None
    ) -> tuple[Inputs, Tensors, dict[KeyPath, Any]]:
        tensors = {path: self._input(inputs, path) for path in inputs.stored}
        variables = {path: tensors[path].requires_grad_() for path in inputs.variables}
        try:
            results = self._call(inputs, tensors | _writable(variables), widening, layers=True)
        except RuntimeError:
            # A NumPy array's strides say nothing about the tensors that the code gets in real use.
            kept = {path: strides for path, strides in inputs.strides.items() if strides.from_torch}
            if len(kept) == len(inputs.strides):
                raise
            return self._forward(replace(inputs, strides=kept), widening)
        return inputs, tensors, results

    def _input(self, inputs: Inputs, path: KeyPath) -> Tensor:
        tensor, strides = self._tensor(inputs, path), inputs.strides.get(path)
        if strides is None or strides.shape != tensor.shape or self.contiguous:
            return tensor
        return with_strides(tensor, strides.steps)

    def _tensor(self, inputs: Inputs, path: KeyPath) -> Tensor:
        device = inputs.devices.get(path, self.device) if self.keeps_devices else self.device
        return to_torch(inputs.array(path)).to("cpu" if self._on_host(inputs) else device)

    def _seed(self, inputs: Inputs, array: Array) -> Tensor:
        """A tangent or cotangent. Its few bits are exact in float32, which every device has."""
        tensor = to_torch(array.copy())
        if self.device == "cpu" or self._on_host(inputs):
            return tensor
        narrow = torch.complex64 if tensor.is_complex() else torch.float32
        return tensor.to(tensor.dtype if has_float64(self.device) else narrow).to(self.device)

    def _private_fn(self, on_host: bool) -> Callable[..., Any]:
        """Copy a module, so that the call does not change its running statistics."""
        if not isinstance(self.fn, torch.nn.Module):
            return self.fn
        return copy.deepcopy(self.fn).to("cpu" if on_host else self.device)

    def _call(
        self, inputs: Inputs, tensors: Tensors, widening: Widening | None, *, layers: bool = False
    ) -> dict[KeyPath, Any]:
        fn = self._private_fn(self._on_host(inputs))
        self._show_dtypes(widening, tensors)
        with _under_mode(widening, tensors):
            results = self._results(fn, inputs, tensors, layers=layers)
            return results if widening is None else widening.finish(results)


def _writable(variables: Tensors) -> dict[KeyPath, Tensor]:
    return {path: writable(tensor) for path, tensor in variables.items()}


def _show_like(widening: Widening | None, seeds: Tensors, results: Mapping[KeyPath, Any]) -> None:
    """An upstream gradient has the dtype of its output."""
    for path, seed in seeds.items():
        if widening and widening.written and isinstance(results[path], Tensor):
            widening.written[seed] = widening.written[results[path]]


def _under_mode(widening: Widening | None, given: Tensors) -> AbstractContextManager[None]:
    return nullcontext() if widening is None else widening.active(given.values())
