"""Runs a JAX function for the harness."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from parity._core.arrays import FLOAT64, Array, epsilon, is_inexact, precision_of, to_numpy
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

Pullback = Callable[[Mapping[KeyPath, Any]], dict[KeyPath, jax.Array]]

# Primitives that move values about and so cannot round them.
_EXACT = {
    *("broadcast_in_dim", "concatenate", "copy", "device_put", "dynamic_slice", "gather", "iota"),
    *("dynamic_update_slice", "max", "min", "neg", "pad", "reshape", "rev", "select_n", "slice"),
    *("split", "squeeze", "stack", "stop_gradient", "tile", "transpose"),
}


class JaxSide(Side):
    def evaluate(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Evaluation:
        with _defaults_for(inputs):
            arrays = {path: jnp.array(array) for path, array in inputs.arrays.items()}
            if cotangents is None or not inputs.variables:
                return Evaluation(export_outputs(self._call(inputs, arrays)), {})
            results, pull = self._linearize(inputs, arrays)
            outputs = export_outputs(results)
            passes = [
                {path: to_numpy(grad) for path, grad in pull(cotangent).items()}
                for cotangent in draw_for(outputs, cotangents)
            ]
        return Evaluation(outputs, stack_passes(passes))

    def narrowings(self, inputs: Inputs, cotangents: Cotangents) -> list[Narrowing]:
        with _defaults_for(inputs):
            arrays = {path: jnp.array(array) for path, array in inputs.arrays.items()}
            results, pull = self._linearize(inputs, arrays)
            cotangent = draw_for(export_outputs(results), cotangents)[0]
            traces = [jax.make_jaxpr(lambda: list(pull(cotangent).values()))()]
            # A function that branches on values cannot be traced, but its backward pass can.
            with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                traces.insert(
                    0, jax.make_jaxpr(lambda: list(self._call(inputs, arrays).values()))()
                )
        return [narrowing for trace in traces for narrowing in _roundings(trace.jaxpr)]

    def pullback(
        self,
        inputs: Inputs,
        arrays: Mapping[KeyPath, jax.Array],
        cotangent: Mapping[KeyPath, jax.Array],
    ) -> dict[KeyPath, jax.Array]:
        return self._linearize(inputs, arrays)[1](cotangent)

    def _call(self, inputs: Inputs, arrays: Mapping[KeyPath, jax.Array]) -> dict[KeyPath, Any]:
        return leaves(self.fn(*inputs.arguments(arrays)), OUTPUT)

    def _linearize(
        self, inputs: Inputs, arrays: Mapping[KeyPath, jax.Array]
    ) -> tuple[dict[KeyPath, Any], Pullback]:
        paths: list[KeyPath] = []
        floating: list[KeyPath] = []

        def flat(*variables: jax.Array) -> tuple[list[jax.Array], list[Any]]:
            given = dict(zip(inputs.variables, variables, strict=True))
            results = self._call(inputs, {**arrays, **given})
            paths.extend(results)
            floating.extend(path for path, leaf in results.items() if _is_floating(leaf))
            return [results[path] for path in floating], list(results.values())

        variables = [arrays[path] for path in inputs.variables]
        primals, vjp, results = jax.vjp(flat, *variables, has_aux=True)

        def pull(cotangent: Mapping[KeyPath, Any]) -> dict[KeyPath, jax.Array]:
            # JAX's complex gradient is the conjugate of torch's, on the way in and out.
            seeds = [
                jnp.conj(jnp.asarray(cotangent[path], primal.dtype))
                for path, primal in zip(floating, primals, strict=True)
            ]
            return dict(zip(inputs.variables, map(jnp.conj, vjp(seeds)), strict=True))

        return dict(zip(paths, results, strict=True)), pull


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


@contextmanager
def _defaults_for(inputs: Inputs) -> Iterator[None]:
    floating: list[Array] = [array for array in inputs.arrays.values() if is_inexact(array)]
    wide = inputs.precision == FLOAT64 or any(precision_of(a) == FLOAT64 for a in floating)
    # By default an accelerator multiplies float32 matrices at a lower precision than torch does.
    with jax.enable_x64(wide), jax.default_matmul_precision("highest"):
        yield


def _roundings(jaxpr: Jaxpr) -> Iterator[Narrowing]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        for body in inner:
            yield from _roundings(body)
        if inner or name in _EXACT:
            continue
        for precision in _precisions(equation.outvars):
            if name == "convert_element_type":
                sources = _precisions(equation.invars)
                if any(epsilon(source) < epsilon(precision) for source in sources):
                    yield Narrowing(precision, "a cast")
            elif precision != FLOAT64:
                yield Narrowing(precision, name)


def _precisions(variables: Any) -> list[Any]:
    dtypes = [getattr(variable.aval, "dtype", bool) for variable in variables]
    return [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
