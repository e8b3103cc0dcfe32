"""Runs a JAX function for the harness: traced once for each precision, or else eagerly."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from parity._backends.jax_compiling import Traced
from parity._backends.jax_program import Unroller
from parity._backends.jaxprs import inspect_jaxpr
from parity._core.arrays import FLOAT32, FLOAT64, Array, is_inexact, to_numpy
from parity._core.inputs import Inputs
from parity._core.program import Program, Source
from parity._core.pytrees import KeyPath
from parity._core.side import (
    UNCHANGED,
    Cotangents,
    DifferentiableSide,
    Evaluation,
    Inspection,
    Mode,
    export_outputs,
    is_layer,
    stack_passes,
)
from parity._core.sources import is_user_code
from parity._frameworks import default_jax_device, jax_internals

Arrays = Mapping[KeyPath, jax.Array]
Pullback = Callable[[Mapping[KeyPath, Any]], dict[KeyPath, jax.Array]]

# The gradients of fewer variables are taken from a function that computes more, unless the rest have
# so many elements that computing them costs more than a compilation.
_MAX_SPARE_GRADIENTS = 1 << 24


@dataclass
class JaxSide(DifferentiableSide):
    """A JAX function. What it has traced and compiled is freed with it.

    Attributes:
        is_pure: False if it keeps state or draws noise, which a trace would freeze.
        traces: For each kind of call, its traces by their variables. None if it cannot be traced.
    """

    framework = "jax"

    is_pure: bool = True
    traces: dict[Hashable, dict[tuple[KeyPath, ...], Traced | None]] = field(default_factory=dict)

    def warm_up(self, inputs: Inputs, cotangents: Cotangents | None = None) -> None:
        with _settings(inputs, UNCHANGED):
            first, second = (self._trace(inputs.varying(()), {}, is_warm_up=True) for _ in range(2))
        if first and second:
            self.is_pure = first.is_same_as(second)
            self._traces_for(inputs, UNCHANGED)[()] = first if self.is_pure else None
        else:
            self._evaluate_eagerly(inputs.varying(()), None, UNCHANGED)

    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        inputs = inputs if cotangents else inputs.varying(())
        is_float32 = mode.widen is not None and mode.widen == FLOAT32 and not mode.perturb
        if is_float32 and self._is_float32_throughout(inputs):
            mode = UNCHANGED  # which is compiled anyway
        with _settings(inputs, mode):
            forward = self._traced(inputs.varying(()), mode)
            # Only the user's own call shows how XLA rounds what they compile, or an accelerator does.
            is_as_written = mode is UNCHANGED and inputs.cast_to is None
            is_own = forward and is_as_written and (forward.has_own_jit or self.accelerator())
            if not (is_own or mode.is_own_call) and (traced := self._traced(inputs, mode)):
                with suppress(Exception):  # the eager call gives a clearer error
                    return self._evaluate_compiled(traced, inputs, cotangents, mode)
        return self._evaluate_eagerly(inputs, cotangents, mode)

    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        inputs = inputs if cotangents else inputs.varying(())
        with _settings(inputs, mode):
            traced = self._traced(inputs, mode)
            found = (
                inspect_jaxpr(traced.closed, inputs.precision)
                if traced
                else self._inspect_backward(inputs)
            )
            if mode.widen is None:
                found.widening_error = ""
            elif not jax_internals.casts_are_widened():
                found.widening_error = f"JAX {jax.__version__} lacks the hook that widens casts"
                found.lacks_hook = True
        return found

    def program(
        self,
        inputs: Inputs,
        mode: Mode,
        cotangents: Mapping[KeyPath, Array] | None = None,
        scope: Callable[[], Any] = lambda: None,
    ) -> Program:
        inputs, seeds = (inputs, cotangents) if cotangents else (inputs.varying(()), {})
        paths: list[KeyPath] = []

        def passes(arrays: list[jax.Array], upstream: list[jax.Array]) -> list[Any]:
            results, pullback = self._linearize(
                inputs, dict(zip(inputs.stored, arrays, strict=True))
            )
            paths.extend(results)
            gradients = pullback(dict(zip(seeds, upstream, strict=True))) if seeds else {}
            return [*results.values(), *gradients.values()]

        program = Program()
        program.inputs = {path: program.node(x.shape) for path, x in inputs.stored.items()}
        program.cotangents = {path: program.node(x.shape) for path, x in seeds.items()}
        given = program.feed(inputs.array, seeds)
        with _settings(inputs, mode):
            shapes = [_type_of(inputs, path) for path in inputs.stored]
            with jax_internals.lines_of_backward_rules(is_user_code) if seeds else nullcontext():
                closed = jax.make_jaxpr(passes)(shapes, list(seeds.values()))
            nodes = Unroller(program, given).call(closed, list(given), Source())
        program.outputs = dict(zip(paths, nodes, strict=False))
        program.gradients = dict(zip(inputs.variables, nodes[len(paths) :], strict=True))
        return program

    def reads_out_of_bounds(self, inputs: Inputs, mode: Mode) -> bool:
        with _settings(inputs, mode), suppress(Exception):  # checkify lacks rules for some loops
            if traced := self._traced(inputs.varying(()), mode):
                run = partial(jax.core.eval_jaxpr, traced.closed.jaxpr, traced.closed.consts)
                checked = checkify.checkify(run, checkify.index_checks)
                error = jax.jit(lambda args: checked(*args)[0])(
                    [*map(inputs.array, traced.arguments)]
                )
                return error.get() is not None
        return False

    def accelerator(self) -> str:
        device = default_jax_device()
        return "" if device.platform == "cpu" else str(device)

    def pullback(
        self, inputs: Inputs, arrays: Arrays, cotangent: Arrays
    ) -> dict[KeyPath, jax.Array]:
        return self._linearize(inputs, arrays)[1](cotangent)

    def pushforward(
        self, inputs: Inputs, tangents: Mapping[KeyPath, Array], mode: Mode
    ) -> dict[KeyPath, Array]:
        paths: list[KeyPath] = []

        def flat(*values: jax.Array) -> list[jax.Array]:
            given = arrays | dict(zip(tangents, values, strict=True))
            results = self._results(self.fn, inputs, given)
            paths.extend(path for path, leaf in results.items() if _is_floating(leaf))
            return [results[path] for path in paths]

        with _settings(inputs, mode):
            arrays = _to_jax(inputs)
            seeds = [jnp.asarray(tangent, arrays[path].dtype) for path, tangent in tangents.items()]
            _, output_tangents = jax.jvp(flat, [arrays[path] for path in tangents], seeds)
            return export_outputs(dict(zip(paths, output_tangents, strict=True)))

    def _inspect_backward(self, inputs: Inputs) -> Inspection:
        """A function that branches on values cannot be traced, but its backward pass can."""
        results, pullback = self._linearize(inputs, _to_jax(inputs))
        closed = jax.make_jaxpr(
            lambda: list(pullback(results).values()) if inputs.variables else []
        )()
        found = inspect_jaxpr(closed, inputs.precision, constants=False)
        found.is_narrow, found.opaque = True, "code that cannot be traced"
        return found

    def _is_float32_throughout(self, inputs: Inputs) -> bool:
        with _settings(inputs, UNCHANGED):
            traced = self._traced(inputs, UNCHANGED)
        return bool(traced and not inspect_jaxpr(traced.closed, FLOAT32).is_narrow)

    def _evaluate_compiled(
        self, traced: Traced, inputs: Inputs, cotangents: Cotangents | None, mode: Mode
    ) -> Evaluation:
        arrays = [jax.device_put(inputs.array(path)) for path in traced.arguments]
        types = traced.cotangents
        zeros = {path: np.broadcast_to(np.zeros((), x.dtype), x.shape) for path, x in types.items()}
        passes = []
        for cotangent in cotangents(zeros) if cotangents and inputs.variables else [{}]:
            seeds = [np.asarray(cotangent[path], x.dtype) for path, x in types.items()]
            results = traced([*arrays, *seeds], mode.perturb)
            gradients = dict(zip(traced.variables, results[len(traced.outputs) :], strict=True))
            passes.append({p: to_numpy(gradients[p], copy=False) for p in inputs.variables})
        outputs = export_outputs(dict(zip(traced.outputs, results, strict=False)))
        return Evaluation(outputs, stack_passes(passes))

    def _evaluate_eagerly(
        self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode
    ) -> Evaluation:
        with _settings(inputs, mode):
            results, pullback = self._linearize(inputs, _to_jax(inputs), layers=True)
            outputs = export_outputs(results)
            if cotangents is None or not inputs.variables:
                return Evaluation(outputs, {})
            passes = [
                {path: to_numpy(grad, copy=False) for path, grad in pullback(cotangent).items()}
                for cotangent in self._draw(outputs, cotangents)
            ]
        return Evaluation(outputs, stack_passes(passes))

    def _traces_for(self, inputs: Inputs, mode: Mode) -> dict[tuple[KeyPath, ...], Traced | None]:
        types = [(path, x.shape, inputs.dtype(path)) for path, x in inputs.stored.items()]
        # Copies of a side share its traces. A dtype goes by name, since float64 equals None.
        call = _Identity(self.fn), tuple(self.ignore), self.non_differentiable, str(mode.widen)
        return self.traces.setdefault((*call, str(inputs.precision), *types), {})

    def _traced(self, inputs: Inputs, mode: Mode) -> Traced | None:
        """The trace for these inputs' types, which is made at its first use."""
        known = self._traces_for(inputs, mode)
        for variables, traced in known.items():
            spare = sum(inputs.stored[path].size for path in {*variables} - {*inputs.variables})
            has_more = inputs.variables and {*inputs.variables} <= {*variables}
            suits = variables == inputs.variables or (has_more and spare < _MAX_SPARE_GRADIENTS)
            if suits and (traced is None or traced.has_constants(inputs)):
                return traced
        forward = self._traced(inputs.varying(()), mode) if inputs.variables else None
        cotangents = {
            path: x
            for path, x in (forward.outputs if forward else {}).items()
            if jnp.issubdtype(x.dtype, jnp.inexact)
            and not (is_layer(path) or path in self.non_differentiable)
        }
        is_traceable = self.is_pure and (forward or not inputs.variables)
        known[inputs.variables] = self._trace(inputs, cotangents) if is_traceable else None
        return known[inputs.variables]

    def _trace(
        self, inputs: Inputs, cotangents: dict[KeyPath, Any], *, is_warm_up: bool = False
    ) -> Traced | None:
        """Trace both passes. Code that reads its integer inputs gets them as constants."""
        paths: list[KeyPath] = []

        def passes(given: list[jax.Array], seeds: list[jax.Array]) -> list[Any]:
            if is_warm_up:  # or a table that the code caches would hold a tracer
                jax_internals.evaluate_constants()
            results, pullback = self._linearize(
                inputs, constants | dict(zip(arguments, given, strict=True)), layers=True
            )
            paths[:] = results
            upstream = dict(zip(cotangents, seeds, strict=True))
            return [*results.values(), *(pullback(upstream).values() if inputs.variables else ())]

        integers = {path: x for path, x in inputs.stored.items() if not is_inexact(x)}
        for fixed in [{}, integers] if integers else [{}]:
            constants = {path: jax.device_put(x) for path, x in fixed.items()}
            arguments = [path for path in inputs.stored if path not in fixed]
            types = [_type_of(inputs, path) for path in arguments]
            with suppress(Exception):
                closed = jax.make_jaxpr(lambda *args: passes(*args))(types, [*cotangents.values()])
                results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in closed.out_avals]
                outputs = dict(zip(paths, results, strict=False))
                return Traced(closed, arguments, fixed, cotangents, outputs, inputs.variables)
        return None

    def _linearize(
        self, inputs: Inputs, arrays: Arrays, *, layers: bool = False
    ) -> tuple[dict[KeyPath, Any], Pullback]:
        paths: list[KeyPath] = []
        differentiable: list[KeyPath] = []

        def flat(*variables: jax.Array) -> tuple[list[jax.Array], list[Any]]:
            given = {**arrays, **dict(zip(inputs.variables, variables, strict=True))}
            results = self._results(self.fn, inputs, given, layers=layers)
            paths.extend(results)
            differentiable.extend(
                path
                for path, leaf in results.items()
                if _is_floating(leaf) and path not in self.non_differentiable
            )
            return [results[path] for path in differentiable], list(results.values())

        def pullback(cotangent: Mapping[KeyPath, Any]) -> dict[KeyPath, jax.Array]:
            # JAX's complex gradient is the conjugate of torch's, on the way in and out.
            seeds = [
                _conjugate(_as_dtype(cotangent[path], primal.dtype))
                for path, primal in zip(differentiable, primals, strict=True)
            ]
            return dict(zip(inputs.variables, map(_conjugate, vjp(seeds)), strict=True))

        if inputs.variables:
            primals, vjp, results = jax.vjp(flat, *map(arrays.get, inputs.variables), has_aux=True)
        else:
            primals, results = flat()
        return dict(zip(paths, results, strict=True)), pullback


class _Identity:
    """A key for any object, by its identity."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: Any) -> bool:
        return self._value is other._value


def _type_of(inputs: Inputs, path: KeyPath) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(inputs.stored[path].shape, inputs.dtype(path))


def _to_jax(inputs: Inputs) -> dict[KeyPath, jax.Array]:
    return {path: jax.device_put(inputs.array(path)) for path in inputs.stored}


def _as_dtype(array: Any, dtype: Any) -> Any:
    """Cast on the host, which compiles nothing and is not widened."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    return jax.device_put(array.astype(dtype))


def _conjugate(array: jax.Array) -> jax.Array:
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


@contextmanager
def _settings(inputs: Inputs, mode: Mode) -> Iterator[None]:
    x64 = inputs.precision == FLOAT64 or FLOAT64 in inputs.precisions
    # By default an accelerator multiplies float32 matrices at a lower precision than torch does.
    with (
        jax.enable_x64(x64),
        jax.default_matmul_precision("highest"),
        jax_internals.widening(mode.widen, float8=mode.widens_float8),
        jax_internals.interpreting_pallas(),
    ):
        yield
