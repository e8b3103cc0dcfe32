"""Runs torch code on JAX arrays: eagerly for concrete arrays, and in an XLA callback for tracers."""

import _thread
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from parity._bridges.dlpack import first_device, to_jax, to_tensor
from parity._frameworks.jax_internals import is_tracing_a_loop

Work = Callable[[list[Tensor]], list[Tensor]]

# XLA runs independent calls concurrently, and all threads share torch's generator.
_CALLBACK_LOCK = threading.RLock()


def is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def is_staging() -> bool:
    """Return whether operations are staged out, as under `jit`, even those on concrete values."""
    return is_traced([jax.lax.neg(0.0)])


def loop_variant() -> list[jax.Array]:
    """Return a value that JAX cannot take for the same in every step of a loop, if one may be needed.

    When it differentiates a `scan`, it moves a call whose arguments never change out of the loop, even
    one with effects. It does not move the reading of a mutable array. That array ties the computation
    to one device, so where there are several it is used only inside a loop.
    """
    if jax.device_count() > 1 and not is_tracing_a_loop():
        return []
    with jax.core.eval_context():
        mutable = jax.new_ref(jnp.zeros((), jnp.int8))
    return [mutable[()]]


def varying_like(arrays: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, mark `arrays` as varying over the mesh axes that any of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    zero = sum(jnp.zeros_like(other, jnp.int8, shape=()) for other in others)
    return [array + jnp.asarray(zero, array.dtype) for array in arrays]


def run_eagerly(work: Work, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Run `work` on views of the arrays, and return copies of its results."""
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)(run_eagerly)(work, arrays)
    tensors = [to_tensor(array) for array in arrays]
    home = first_device(arrays[0]) if arrays else None
    return [to_jax(x, home) for x in work(tensors)]


def staged(
    work: Work, shapes: Sequence[jax.ShapeDtypeStruct], *, has_side_effect: bool = False
) -> Callable[..., list[jax.Array]]:
    """Return a JAX function that runs `work` in a callback, on views of XLA's buffers.

    The callback is in Python, which is slower to enter than C++ but needs no compiled extension.
    """

    def fill(targets: list[Tensor], tensors: list[Tensor]) -> None:
        with _CALLBACK_LOCK:
            for target, result in zip(targets, work(tensors), strict=True):
                if result.shape != target.shape:  # which `copy_` might broadcast
                    raise ValueError(
                        f"a result has shape {result.shape}, but {target.shape} was expected"
                    )
                target.copy_(result)

    def call_back(context: Any, outputs: list[Any], *inputs: Any) -> None:
        if torch.is_inference_mode_enabled():
            return torch.inference_mode(False)(call_back)(context, outputs, *inputs)
        # These are built from capsules, so that torch waits on no stream but XLA's own.
        targets = [from_dlpack(buffer.__dlpack__()) for buffer in outputs]
        tensors = [from_dlpack(buffer.__dlpack__()) for buffer in inputs]
        if not any(tensor.is_cuda for tensor in (*tensors, *targets)):
            return fill(targets, tensors)
        with torch.cuda.ExternalStream(context.stream):
            return fill(targets, tensors)

    def interruptible(*args: Any) -> None:
        try:
            call_back(*args)
        except KeyboardInterrupt:
            raise _InterruptedError from None

    options = {"has_side_effect": has_side_effect, "vmap_method": "sequential"}
    return jax.jit(buffer_callback(interruptible, list(shapes), **options))  # type: ignore[arg-type]


class _InterruptedError(Exception):
    """XLA turns any exception into an error of its own. When it drops this one, Ctrl-C is raised anew."""

    __del__: Any = (
        _thread.interrupt_main
    )  # not Python code, which would receive the interrupt itself
