"""Runs torch code on JAX arrays: at once if they have values, and else when XLA gets to it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from parity._interop.dlpack import to_jax, to_tensor

Work = Callable[[list[Tensor]], list[Tensor]]

# XLA runs independent calls side by side, and torch has one generator for all its threads.
_ONE_AT_A_TIME = threading.RLock()


def is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, even those on known values."""
    return is_traced([jax.lax.neg(0.0)])


def varying_like(arrays: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, marks them as differing between the devices that any of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    zero = sum(jnp.zeros_like(other, jnp.int8, shape=()) for other in others)
    return [array + jnp.asarray(zero, array.dtype) for array in arrays]


def run_now(work: Work, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """`work` returns tensors that nothing else refers to, though their memory may be shared."""
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)(run_now)(work, arrays)
    tensors = [to_tensor(array) for array in arrays]
    lent = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    return [to_jax(x if _may_keep(x, lent) else x.clone()) for x in work(tensors)]


def staged(
    work: Work, shapes: Sequence[jax.ShapeDtypeStruct], *, has_side_effect: bool = False
) -> Callable[..., list[jax.Array]]:
    """A JAX function that calls back. It reads XLA's buffers where they are."""

    def fill(targets: list[Tensor], tensors: list[Tensor]) -> None:
        with _ONE_AT_A_TIME:
            for target, result in zip(targets, work(tensors), strict=True):
                if result.shape != target.shape:  # which `copy_` might broadcast
                    raise ValueError(
                        f"a result has shape {result.shape}, but {target.shape} was expected"
                    )
                target.copy_(result)

    def call_back(context: Any, outputs: list[Any], *inputs: Any) -> None:
        if torch.is_inference_mode_enabled():
            return torch.inference_mode(False)(call_back)(context, outputs, *inputs)
        # From capsules, so that torch waits on no stream but XLA's own.
        targets = [from_dlpack(buffer.__dlpack__()) for buffer in outputs]
        tensors = [from_dlpack(buffer.__dlpack__()) for buffer in inputs]
        if not (tensors and tensors[0].is_cuda):
            return fill(targets, tensors)
        with torch.cuda.ExternalStream(context.stream):
            return fill(targets, tensors)

    options = {"has_side_effect": has_side_effect, "vmap_method": "sequential"}
    return jax.jit(buffer_callback(call_back, list(shapes), **options))  # type: ignore[arg-type]


def _may_keep(tensor: Tensor, lent: set[int]) -> bool:
    """Whether no later write in torch, as to a parameter that was returned, can reach its memory."""
    storage = tensor.untyped_storage()
    # No public function counts a storage's users. These two are `tensor` and `storage`.
    return storage.data_ptr() in lent or torch._C._storage_Use_Count(storage._cdata) <= 2
