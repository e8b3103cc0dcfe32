"""Patches JAX's tracing to widen dtypes and to keep source lines. The private hooks are all here.

Widening has to happen while tracing, since the constants in a finished jaxpr are already rounded.
"""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp

from parity._backends.sources import is_user_code
from parity._core.arrays import Precision, is_coarser

_MODULE = "jax._src.dtypes"
# These choose the dtype that code asks for, that an integer is promoted to, and that arithmetic gives.
_HOOKS = ("check_and_canonicalize_user_dtype", "to_inexact_dtype", "lattice_result_type")

# Part of every cache's key, so that the user's later calls never reuse a widened trace. It holds
# a dtype's name, since NumPy's float64 compares equal to None.
_TARGET = jax.make_user_context(None)
_OWN_LINES = jax.make_user_context(False)


@contextmanager
def widening(target: Precision | None) -> Iterator[None]:
    """Widen to `target` in this thread, as far as this version of JAX has the hooks for it."""
    with ExitStack() as stack:
        for name in _HOOKS if target is not None else ():
            with suppress(ImportError, AttributeError):
                module = import_module(_MODULE)
                stack.enter_context(patch.object(module, name, _hooked(getattr(module, name))))
        stack.enter_context(_TARGET(None if target is None else target.name))
        yield


@contextmanager
def lines_of_backward_rules() -> Iterator[None]:
    """Give a `custom_vjp`'s backward rule its own lines. JAX gives it the forward call's line."""
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):
            module = import_module("jax._src.source_info_util")
            hook = functools.partial(_current_source, module.current)
            stack.enter_context(patch.object(module, "current", hook))
        stack.enter_context(_OWN_LINES(True))
        yield


def _current_source(original: Callable[[], Any]) -> Any:
    source, is_in_user_code = original(), False
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name.startswith(("backward_pass", "eval_jaxpr")):
            is_rule = is_in_user_code and frame.f_code.co_name.startswith("backward_pass")
            return source.replace(traceback=source.traceback.get_traceback()) if is_rule else source
        is_in_user_code = is_in_user_code or is_user_code(frame.f_code.co_filename)
    return source


def casts_are_widened() -> bool:
    """Whether the hooks have any effect. Call it inside `widening`."""
    return bool(jax.eval_shape(lambda: jnp.ones(1).astype(jnp.bfloat16)).dtype != jnp.bfloat16)


def _hooked(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if any(isinstance(arg, str) and arg in ("view", "bitcast_convert_type") for arg in args):
            return result  # these reinterpret bits, and do not round
        return (_wide(result[0]), *result[1:]) if isinstance(result, tuple) else _wide(result)

    return hook


def _wide(dtype: Any) -> Any:
    if _TARGET.value is None or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    target = jnp.dtype(_TARGET.value)
    if not is_coarser(jnp.finfo(dtype).dtype, target):
        return dtype
    return jnp.dtype(complex) if jnp.issubdtype(dtype, jnp.complexfloating) else target
