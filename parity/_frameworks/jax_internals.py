"""Every private API of JAX that the harness uses. Each has a test of its own.

Where a hook has moved, the code runs without it, and the report says what that cost.
"""

import functools
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace
from jax.interpreters.partial_eval import dce_jaxpr_consts

_MODULE = "jax._src.dtypes"
# These choose the dtype that code asks for, that an integer is promoted to, and that arithmetic gives.
_HOOKS = ("check_and_canonicalize_user_dtype", "to_inexact_dtype", "lattice_result_type")
_SLICE_STARTS = "jax._src.lax.slicing", "_dynamic_slice_indices"
_PALLAS, _PALLAS_CORE = "jax._src.pallas.pallas_call", "jax._src.pallas.core"
_INTEGER_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "min", "max", "select_n"}
_INTEGER_ARITHMETIC |= {"lt", "le", "gt", "ge", "eq", "ne"}
_STAGING = (
    "stage_value",
    "process_primitive",
    "process_custom_jvp_call",
    "process_custom_vjp_call",
)

# Part of every cache's key, so that the user's later calls never reuse a widened trace. It holds
# a dtype's name, since NumPy's float64 compares equal to None.
_TARGET = jax.make_user_context(None)
_FLOAT8 = jax.make_user_context(True)  # whether 8-bit floats are widened too
_INTERPRETS = jax.make_user_context(False)
_OWN_LINES = jax.make_user_context(False)
_PATCHING = threading.RLock()  # two threads would restore each other's patches


@contextmanager
def widening(target: np.dtype[Any] | None, *, float8: bool = True) -> Iterator[None]:
    """Trace with `target` for every narrower dtype, in this thread.

    It has to happen while tracing, since the constants in a finished jaxpr are already rounded.
    """
    with ExitStack() as stack:
        for name in _HOOKS if target is not None else ():
            _patch(stack, _MODULE, name, _widening_hook)
        if target is not None:
            _patch(stack, *_SLICE_STARTS, _of_one_dtype)
        stack.enter_context(_TARGET(None if target is None else target.name))
        stack.enter_context(_FLOAT8(float8 or target is None))
        yield


@contextmanager
def interpreting_pallas() -> Iterator[None]:
    """Trace every Pallas kernel for interpret mode, with its outputs and scratch memory widened."""
    if _PALLAS not in sys.modules:
        yield
        return

    def bind(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
        return original(*args, **params | {"interpret": params["interpret"] or _INTERPRETS.value})

    def widen(original: Callable[..., Any], *args: Any) -> Any:
        aval = original(*args)
        inner = getattr(aval, "inner_aval", aval)
        if _TARGET.value is None or not hasattr(inner, "dtype"):
            return aval
        wide = inner.update(dtype=_wide(inner.dtype))
        return wide if inner is aval else aval.update(inner_aval=wide)

    with ExitStack() as stack:
        _patch(stack, sys.modules[_PALLAS].pallas_call_p, "bind", bind)
        _patch(stack, _PALLAS_CORE, "_convert_out_shape_to_aval", widen)
        reference = import_module(_PALLAS_CORE).MemoryRef
        scratch = functools.partialmethod(lambda ref, get: widen(get, ref), reference.get_ref_aval)
        stack.enter_context(patch.object(reference, "get_ref_aval", scratch))
        for name in _INTEGER_ARITHMETIC if jax.enable_x64.value else ():
            _patch(stack, getattr(jax.lax, f"{name}_p"), "bind", _with_one_integer_type)
        stack.enter_context(_INTERPRETS(True))
        yield


def pallas_as_jaxpr(equation: Any) -> Any:
    """A `pallas_call` as a loop over its grid, in which each operation keeps its source line."""
    interpret = import_module("jax._src.pallas.hlo_interpreter").pallas_call_hlo_interpret
    params = {name: x for name, x in equation.params.items() if name != "interpret"}
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    return jax.make_jaxpr(functools.partial(interpret, **params))(*types)


def casts_are_widened() -> bool:
    """Whether the hooks have any effect. Call it inside `widening`."""
    return bool(jax.eval_shape(lambda: jnp.ones(1).astype(jnp.bfloat16)).dtype != jnp.bfloat16)


@contextmanager
def lines_of_backward_rules(is_user_code: Callable[[str], bool]) -> Iterator[None]:
    """Give a `custom_vjp`'s backward rule its own lines. JAX gives it the forward call's line."""

    def current_source(original: Callable[[], Any]) -> Any:
        source, is_in_user_code = original(), False
        for frame, _ in traceback.walk_stack(None) if _OWN_LINES.value else ():
            name = frame.f_code.co_name
            if name.startswith(("backward_pass", "eval_jaxpr")):
                is_rule = is_in_user_code and name.startswith("backward_pass")
                own = source.replace(traceback=source.traceback.get_traceback())
                return own if is_rule else source
            is_in_user_code = is_in_user_code or is_user_code(frame.f_code.co_filename)
        return source

    with ExitStack() as stack:
        _patch(stack, "jax._src.source_info_util", "current", current_source)
        stack.enter_context(_OWN_LINES(True))
        yield


def frames_of(equation: Any) -> list[Any]:
    """The frames inside the equation's own jaxpr, since a cached jaxpr keeps its first caller's."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [*itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames)][::-1]


def without_dead_code(closed: Any) -> tuple[Any, list[Any]]:
    """A closed jaxpr's equations and constants that its results or effects depend on."""
    live, is_used, _ = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return live, list(itertools.compress(closed.consts, is_used))


def compiler_options(*, optimises: bool) -> dict[str, Any]:
    """XLA's options to keep every cast. Without `optimises`, it compiles several times as fast."""
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if jax.default_backend() != "cpu":
        return options
    if not optimises:
        options |= {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    if not optimises and jax.__version__.startswith("0.10."):  # later versions lack it
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def is_tracing_a_loop() -> bool:
    """Whether the caller is inside the body of a `scan`, however deeply."""
    file = inspect.unwrap(jax.lax.scan).__code__.co_filename
    return any(frame.f_code.co_filename == file for frame, _ in traceback.walk_stack(None))


def evaluate_constants() -> None:
    """Let the current trace evaluate what depends on no argument, as an eager call would.

    `jax.ensure_compile_time_eval` does that in nested traces too, where it would run Flax's initialisers.
    """
    trace: Any = find_top_trace(())
    trace.__class__ = _evaluating(trace.__class__)


@functools.cache
def _evaluating(trace_type: type) -> type:
    def evaluated(stage: Callable[..., Any]) -> Callable[..., Any]:
        def method(trace: Any, *args: Any, **params: Any) -> Any:
            operands = next((arg for arg in args if isinstance(arg, tuple | list)), args)
            if any(isinstance(operand, jax.core.Tracer) for operand in operands):
                return stage(trace, *args, **params)
            with jax.ensure_compile_time_eval():
                return stage(trace, *args, **params)

        return method

    methods = {n: evaluated(getattr(trace_type, n)) for n in _STAGING if hasattr(trace_type, n)}
    return type(trace_type.__name__, (trace_type,), {"__slots__": (), **methods})


def _patch(stack: ExitStack, module: Any, name: str, hook: Callable[..., Any]) -> None:
    """Until the stack closes, call `hook(original, ...)` in place of a function, if it exists."""
    stack.enter_context(_PATCHING)
    with suppress(ImportError, AttributeError):
        owner = import_module(module) if isinstance(module, str) else module
        original = getattr(owner, name)
        hooked = functools.update_wrapper(functools.partial(hook, original), original)
        stack.enter_context(patch.object(owner, name, hooked))


def _widening_hook(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if any(isinstance(arg, str) and arg in ("view", "bitcast_convert_type") for arg in args):
        return result  # these reinterpret bits, and do not round
    return (_wide(result[0]), *result[1:]) if isinstance(result, tuple) else _wide(result)


def _of_one_dtype(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With 64-bit types a Python 0 is an int64, which may not stand beside an int32 position."""
    starts = original(*args, **kwargs)
    if _TARGET.value is None or len({jnp.result_type(start) for start in starts}) < 2:
        return starts
    return [jax.lax.convert_element_type(start, int) for start in starts]


def _with_one_integer_type(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """The same for a program's number, which is always an int32, in `lax.div` and its kin."""
    names = [str(jax.typeof(x).dtype) for x in args]
    if _INTERPRETS.value and {*names} - {"bool"} == {"int32", "int64"}:
        narrow = functools.partial(jax.lax.convert_element_type, new_dtype="int32")
        args = tuple(
            narrow(x) if name == "int64" else x for x, name in zip(args, names, strict=True)
        )
    return original(*args, **params)


def _wide(dtype: Any) -> Any:
    if _TARGET.value is None or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    target = jnp.dtype(_TARGET.value)
    is_kept = jnp.finfo(dtype).bits <= 8 and not _FLOAT8.value
    if is_kept or jnp.finfo(dtype).eps <= jnp.finfo(target).eps:
        return dtype
    return jnp.dtype(complex) if jnp.issubdtype(dtype, jnp.complexfloating) else target
