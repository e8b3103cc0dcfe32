"""Inspects a jaxpr for roundings and constants, and modifies those constants."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Var, jaxprs_in_params

from parity._core.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, Precision, is_coarser
from parity._core.rounding import RoundedConstant, Rounding, rounded_to, short_path
from parity._core.side import Inspection

# Primitives that only move or select values, and so cannot round them.
_EXACT = {
    *("broadcast_in_dim", "concatenate", "copy", "device_put", "dynamic_slice", "gather", "iota"),
    *("dynamic_update_slice", "max", "min", "neg", "pad", "reshape", "rev", "select_n", "slice"),
    *("split", "squeeze", "stack", "stage", "stop_gradient", "tile", "transpose", "unstack"),
}
# What XLA's algebra combines with a neighbour, and what it looks through to do so.
_REWRITABLE = {"exp", "log", "log1p", "pow", "integer_pow", "square", "sqrt", "rsqrt", "div"}
_TRANSPARENT = {"broadcast_in_dim", "convert_element_type", "reshape", "neg"}
_NEVER_FUSED = ("dot_general", "conv_general_dilated", "reduce_", "scatter", "sort")
_OPAQUE = {"pure_callback", "io_callback", "ffi_call", "buffer_callback"}


def inspect_jaxpr(closed: Any, precision: Precision, *, constants: bool = True) -> Inspection:
    """Find what a closed jaxpr computes in a lower precision than that of its inputs, `precision`."""
    found = Inspection()
    roundings: dict[Precision, Rounding] = {}
    for equation in equations(closed.jaxpr):
        name = equation.primitive.name
        used = _precisions([*equation.invars, *equation.outvars])
        found.is_narrow |= any(is_coarser(one, precision) for one in used)
        result = _rounds_to(equation)
        if result is not None and is_coarser(result, precision) and result not in roundings:
            label = "a cast" if name == "convert_element_type" else name
            roundings[result] = Rounding(result, label + _location(equation))
        if name in _OPAQUE:
            found.opaque = name + _location(equation)
        elif name == "pallas_call":
            found.kernels[equation.params["jaxpr"].debug_info.func_name] = None
        elif name == "while":
            found.iterates |= bool(_precisions(_inputs(equation.params["cond_jaxpr"].jaxpr)))
        elif name == "bitcast_convert_type" and _splits_a_float(equation):
            found.widening_error = f"it reads the bits of a float{_location(equation)}"
    found.roundings = list(roundings.values())

    for value in constants_in(closed.jaxpr, closed.consts) if constants else ():
        # A cast of a scalar leaves only the rounded scalar in the jaxpr, so widening may matter.
        found.is_narrow |= value.size == 1 and rounded_to(value, computed=True) is not None
        if (rounded := rounded_to(value)) is not None and is_coarser(rounded, precision):
            name = f"a table of shape {list(value.shape)}" if value.ndim else f"{value.item():.9g}"
            found.constants.append(RoundedConstant(rounded, value, name))
            found.is_narrow = True
    return found


def constants_in(jaxpr: Any, consts: Iterable[Any] = (), *, floating: bool = True) -> list[Array]:
    """The values of a jaxpr's literals and constants at any depth. By default only floating ones."""
    values, variables = list(consts), list(jaxpr.outvars)
    for equation in equations(jaxpr):
        variables += equation.invars
        for parameter in equation.params.values():
            for body in parameter if type(parameter) is tuple else [parameter]:
                values += getattr(body, "consts", ())
        variables += [v for body in jaxprs_in_params(equation.params) for v in body.outvars]
    values += [variable.val for variable in variables if isinstance(variable, Literal)]
    return [
        np.asarray(jax.random.key_data(x) if _is_key(x) else x)
        for x in values
        if not isinstance(x, jax.core.Tracer) and (_is_inexact(jax.typeof(x)) or not floating)
    ]


def _is_key(value: Any) -> bool:
    return bool(jnp.issubdtype(getattr(value, "dtype", bool), jax.dtypes.prng_key))


def map_constants(program: Any, change: Callable[[Array], Array]) -> Any:
    """A jaxpr, open or closed, with other values in its literals and constants at any depth."""

    def constant(value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or not _is_inexact(jax.typeof(value)):
            return value
        old = np.asarray(value)
        new = change(old)
        return value if new is old else new

    def atom(variable: Any) -> Any:
        is_literal = isinstance(variable, Literal)
        if is_literal and (value := constant(variable.val)) is not variable.val:
            return Literal(value.astype(variable.aval.dtype), variable.aval)
        return variable

    def parameter(value: Any) -> Any:
        if type(value) is tuple:
            return _keep(value, tuple(map(parameter, value)))
        return map_constants(value, change) if hasattr(value, "eqns") else value

    def equation(old: Any) -> Any:
        invars = _keep(old.invars, [*map(atom, old.invars)])
        values = _keep([*old.params.values()], changed := [*map(parameter, old.params.values())])
        if invars is old.invars and values is not changed:
            return old
        return old.replace(invars=invars, params=dict(zip(old.params, values, strict=True)))

    jaxpr = body = getattr(program, "jaxpr", program)
    eqns = _keep(jaxpr.eqns, [*map(equation, jaxpr.eqns)])
    outvars = _keep(jaxpr.outvars, [*map(atom, jaxpr.outvars)])
    if eqns is not jaxpr.eqns or outvars is not jaxpr.outvars:
        body = jaxpr.replace(eqns=eqns, outvars=outvars)
    if not hasattr(program, "consts"):
        return body
    consts = _keep(program.consts, [*map(constant, program.consts)])
    unchanged = body is jaxpr and consts is program.consts
    return program if unchanged else program.replace(jaxpr=body, consts=consts)


def with_barriers(jaxpr: Any) -> Any:
    """Keep XLA from algebra across equations, such as `(x + 1) - 1 = x` or `log(exp(x)) = x`.

    An eager call gives it no chance of that. Turning the pass off instead can crash the compiler.
    """
    fixed = set[Any]()  # the variables that depend on literals alone
    rewritable, guarded = set[Any](), set[Any]()
    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, equation.outvars
        operands = [v for v in equation.invars if not (isinstance(v, Literal) or v in fixed)]
        # An operand is a known number, or the same one twice.
        is_special = name in ("add", "sub", "mul") and len(set(operands)) < 2
        if not operands:
            fixed.update(results)
        elif (is_special or name in _REWRITABLE) and _is_inexact(results[0].aval):
            guarded.update(rewritable.intersection(operands))
            rewritable.update(results)
        elif name in _TRANSPARENT and operands[0] in rewritable:
            rewritable.update(results)
    eqns = []
    for equation in jaxpr.eqns:
        if guarded.isdisjoint(equation.outvars):
            eqns.append(equation)
        else:
            inner = [Var(equation.outvars[0].aval)]
            eqns.append(equation.replace(outvars=inner))
            eqns.append(
                equation.replace(primitive=jax.lax.optimization_barrier_p, invars=inner, params={})
            )
    return jaxpr.replace(eqns=eqns)


def longest_chain(jaxpr: Any) -> int:
    """The most operations in a row that XLA could fuse into one, as in an unrolled loop."""
    lengths: dict[Any, int] = {}
    for equation in jaxpr.eqns:
        own = max(map(longest_chain, jaxprs_in_params(equation.params)), default=1)
        before = (lengths.get(v, 0) for v in equation.invars if not isinstance(v, Literal))
        if not equation.primitive.name.startswith(_NEVER_FUSED):
            lengths.update(dict.fromkeys(equation.outvars, own + max(before, default=0)))
    return max(lengths.values(), default=0)


def _keep(old: Any, new: Any) -> Any:
    """Return `old` if no item changed, so that what was compiled for it is reused."""
    return old if all(a is b for a, b in zip(old, new, strict=True)) else new


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from equations(body)


def _inputs(jaxpr: Any) -> list[Any]:
    return [variable for equation in jaxpr.eqns for variable in equation.invars]


def _rounds_to(equation: Any) -> Precision | None:
    name = equation.primitive.name
    if name == "reduce_precision":
        bits = equation.params["mantissa_bits"]
        return next((p for p in (BFLOAT16, FLOAT16, FLOAT32) if bits <= jnp.finfo(p).nmant), None)
    results = _precisions(equation.outvars)
    if not results or name in _EXACT or any(jaxprs_in_params(equation.params)):
        return None
    result = max(results, key=lambda precision: float(jnp.finfo(precision).eps))
    if name == "convert_element_type":
        return result if any(is_coarser(result, p) for p in _precisions(equation.invars)) else None
    return result


def _splits_a_float(equation: Any) -> bool:
    source, result = (v.aval for v in (equation.invars[0], equation.outvars[0]))
    return _is_inexact(source) and source.dtype.itemsize != result.dtype.itemsize


def _precisions(variables: Iterable[Any]) -> list[Precision]:
    found = (_precision(getattr(variable.aval, "dtype", bool)) for variable in variables)
    return [precision for precision in found if precision is not None]


@functools.cache
def _precision(dtype: Any) -> Precision | None:
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.inexact) else None


def _is_inexact(aval: Any) -> bool:
    return _precision(getattr(aval, "dtype", bool)) is not None


def _location(equation: Any) -> str:
    found = re.match(r"(.+?):(\d+)", source_info_util.summarize(equation.source_info))
    if found is None or Path(__file__).parent == Path(found[1]).parent:
        return ""
    return f" at {short_path(found[1])}:{found[2]}"
