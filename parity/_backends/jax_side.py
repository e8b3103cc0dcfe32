"""Runs a JAX function for the harness."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from parity._backends.jax_hooks import casts_are_widened, lines_of_backward_rules, widening
from parity._backends.jax_program import Unroller
from parity._backends.jaxprs import call_with_constants, inspect_jaxpr
from parity._core.arrays import FLOAT64, Array, is_inexact, to_numpy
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
    stack_passes,
)

Arrays = Mapping[KeyPath, jax.Array]
Pullback = Callable[[Mapping[KeyPath, Any]], dict[KeyPath, jax.Array]]


class JaxSide(DifferentiableSide):
    framework = "jax"

    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        inputs = inputs if cotangents else inputs.varying(())
        with _settings(inputs, mode):
            results, pullback = self._linearize(inputs, _to_jax(inputs), mode)
            outputs = export_outputs(results)
            if cotangents is None or not inputs.variables:
                return Evaluation(outputs, {})
            passes = [
                {path: to_numpy(grad, copy=False) for path, grad in pullback(cotangent).items()}
                for cotangent in self._draw(outputs, cotangents)
            ]
        return Evaluation(outputs, stack_passes(passes))

    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        inputs = inputs if cotangents else inputs.varying(())
        floating = [path for path, array in inputs.stored.items() if is_inexact(array)]
        fixed = {path: inputs.array(path) for path in inputs.stored if path not in floating}

        def both_passes(*values: jax.Array) -> list[Any]:
            results, pullback = self._linearize(
                inputs, arrays | dict(zip(floating, values, strict=True))
            )
            return [*results.values(), *(pullback(results).values() if inputs.variables else ())]

        with _settings(inputs, mode):
            arrays = {path: jnp.asarray(array) for path, array in fixed.items()}
            shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in map(inputs.array, floating)]
            try:
                found = inspect_jaxpr(jax.make_jaxpr(both_passes)(*shapes), inputs.precision)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                found = self._inspect_backward(inputs)
            if mode.widen is None:
                found.widening_error = ""
            elif not casts_are_widened():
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
            shapes = [
                jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(inputs.array, inputs.stored)
            ]
            with lines_of_backward_rules() if seeds else nullcontext():
                closed = jax.make_jaxpr(passes)(shapes, list(seeds.values()))
            nodes = Unroller(program, given).call(closed, list(given), Source())
        program.outputs = dict(zip(paths, nodes, strict=False))
        program.gradients = dict(zip(inputs.variables, nodes[len(paths) :], strict=True))
        return program

    def may_use_tf32(self) -> bool:
        return jax.default_backend() != "cpu"

    def pullback(
        self, inputs: Inputs, arrays: Arrays, cotangent: Arrays
    ) -> dict[KeyPath, jax.Array]:
        return self._linearize(inputs, arrays)[1](cotangent)

    def pushforward(
        self, inputs: Inputs, tangents: Mapping[KeyPath, Array], mode: Mode
    ) -> dict[KeyPath, Array]:
        paths: list[KeyPath] = []

        def flat(*values: jax.Array) -> list[jax.Array]:
            results = self._call(inputs, arrays | dict(zip(tangents, values, strict=True)))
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

    def _call(self, inputs: Inputs, arrays: Arrays) -> dict[KeyPath, Any]:
        return self._outputs(self.fn(*inputs.arguments(arrays)))

    def _linearize(
        self, inputs: Inputs, arrays: Arrays, mode: Mode = UNCHANGED
    ) -> tuple[dict[KeyPath, Any], Pullback]:
        paths: list[KeyPath] = []
        differentiable: list[KeyPath] = []
        floating = [path for path, array in arrays.items() if _is_floating(array)]

        def forward(*values: jax.Array) -> Any:
            given = {**arrays, **dict(zip(floating, values, strict=True))}

            def flat(*variables: jax.Array) -> tuple[list[jax.Array], list[Any]]:
                results = self._call(
                    inputs, given | dict(zip(inputs.variables, variables, strict=True))
                )
                paths.extend(results)
                differentiable.extend(
                    path
                    for path, leaf in results.items()
                    if _is_floating(leaf) and path not in self.non_differentiable
                )
                return [results[path] for path in differentiable], list(results.values())

            if not inputs.variables:
                return [], None, flat()[1]
            return jax.vjp(flat, *(given[path] for path in inputs.variables), has_aux=True)

        call: Any = partial(call_with_constants, mode.perturb) if mode.perturb else _call_plainly
        primals, vjp, results = call(forward, *(arrays[path] for path in floating))

        def pullback(cotangent: Mapping[KeyPath, Any]) -> dict[KeyPath, jax.Array]:
            # JAX's complex gradient is the conjugate of torch's, on the way in and out.
            seeds = [
                _conjugate(_as_dtype(cotangent[path], primal.dtype))
                for path, primal in zip(differentiable, primals, strict=True)
            ]
            gradients = call(lambda vjp, seeds: vjp(seeds), vjp, seeds)
            return dict(zip(inputs.variables, map(_conjugate, gradients), strict=True))

        return dict(zip(paths, results, strict=True)), pullback


def _call_plainly(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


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
    with jax.enable_x64(x64), jax.default_matmul_precision("highest"), widening(mode.widen):
        yield
