"""Runs torch code on JAX arrays: eagerly for concrete arrays, and in an XLA callback for tracers."""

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
from parity._frameworks.torch_internals import use_count

Work = Callable[[list[Tensor]], list[Tensor]]

# XLA runs independent calls concurrently, and all threads share torch's generator.
_CALLBACK_LOCK = threading.RLock()


def is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def is_staging() -> bool:
    """Return whether operations are staged out, as under `jit`, even those on concrete values."""
    return is_traced([jax.lax.neg(0.0)])


def varying_like(arrays: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, mark `arrays` as varying over the mesh axes that any of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    zero = sum(jnp.zeros_like(other, jnp.int8, shape=()) for other in others)
    return [array + jnp.asarray(zero, array.dtype) for array in arrays]


def run_eagerly(work: Work, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Run `work` eagerly. It must return new tensor objects, though their memory may be shared."""
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)(run_eagerly)(work, arrays)
    tensors = [to_tensor(array) for array in arrays]
    shared = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    home = first_device(arrays[0]) if arrays else None
    return [to_jax(x if _is_safe_to_share(x, shared) else x.clone(), home) for x in work(tensors)]


def staged(
    work: Work, shapes: Sequence[jax.ShapeDtypeStruct], *, has_side_effect: bool = False
) -> Callable[..., list[jax.Array]]:
    """Return a JAX function that runs `work` in a callback, on XLA's buffers and without a copy.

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

    options = {"has_side_effect": has_side_effect, "vmap_method": "sequential"}
    return jax.jit(buffer_callback(call_back, list(shapes), **options))  # type: ignore[arg-type]


def _is_safe_to_share(tensor: Tensor, shared: set[int]) -> bool:
    """Return whether no later write in torch, as to a returned parameter, can reach its memory."""
    storage = tensor.untyped_storage()
    # The two references to expect are `tensor` and `storage`.
    return storage.data_ptr() in shared or use_count(storage) <= 2
