"""Runs the steps of a JAX training loop, widened or as written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from parity._core.arrays import FLOAT64, Array
from parity._frameworks import jax_internals

# Part of every cache's key, since a step that is traced here has no dropout, or scaled gradients.
_SCALES = jax.make_user_context(None)
_FACTOR = np.ones(())  # a compiled step reads it each time


class JaxRuntime:
    def __init__(self, is_widened: bool, scales: bool, has_float64: bool) -> None:
        self.factor, self._is_widened, self._scales = 1.0, is_widened, scales
        self._x64 = is_widened or has_float64

    def array(self, array: Array) -> Any:
        return jax.device_put(array.copy())

    @contextmanager
    def running(self) -> Iterator[None]:
        _FACTOR[...] = self.factor
        with ExitStack() as stack:
            stack.enter_context(jax.enable_x64(self._x64))
            stack.enter_context(jax.default_matmul_precision("highest"))
            stack.enter_context(_SCALES(self._scales))
            target = FLOAT64 if self._is_widened else None
            stack.enter_context(jax_internals.widening(target, float8=False))
            stack.enter_context(jax_internals.interpreting_pallas())
            for name in ("grad", "value_and_grad") if self._scales else ():
                stack.enter_context(patch.object(jax, name, partial(_scaling, getattr(jax, name))))
            yield


def _scaling(
    transform: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def scaled(*inputs: Any, **options: Any) -> Any:
        found = fn(*inputs, **options)
        loss, *rest = found if isinstance(found, tuple) else (found,)
        factor = jax.pure_callback(_FACTOR.copy, jax.ShapeDtypeStruct((), float))
        loss += (factor - 1) * (loss - jax.lax.stop_gradient(loss))
        return (loss, *rest) if rest else loss

    return transform(scaled, *args, **kwargs)
