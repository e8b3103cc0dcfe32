"""Converts single arrays through DLPack.

Whatever a caller gets is a copy. JAX computes asynchronously and assumes that its arrays never change,
while torch writes in place, so memory that both held would sooner or later give a wrong number.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from parity._frameworks import default_jax_device

# The non-array leaves that a result may hold. Any other object could hide an array and its gradient.
PLAIN_VALUES = (bool, int, float, complex, str, bytes)

_SAMPLES = 512
_TO_32_BITS = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def to_jax(tensor: Tensor, device: Any = None) -> jax.Array:
    """Copy a tensor. By default it stays on a GPU that JAX has too, or goes to JAX's default device."""
    tensor = in_jax_dtype(materialized(tensor), has_x64())
    stays = tensor.is_cuda and jax.default_backend() == "gpu"
    device = device or (None if stays else default_jax_device())
    layout = torch.contiguous_format
    tensor = tensor.to(tensor.device if stays else "cpu", copy=True, memory_format=layout)
    array: jax.Array = jax.dlpack.from_dlpack(tensor)
    return array if device is None or array.device == device else jax.device_put(array, device)


def to_tensor(array: jax.Array) -> Tensor:
    """Wait for the array, and return a view to be copied. A sharded array is gathered on its first device."""
    if array.sharding.num_devices > 1:
        array = jax.device_put(array, first_device(array))
    return from_dlpack(array)


def first_device(array: jax.Array) -> Any:
    return min(array.devices(), key=lambda device: device.id)


def main_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where torch would put a result: scalars on the CPU may accompany tensors on an accelerator."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def materialized(tensor: Tensor) -> Tensor:
    """Return the tensor dense, detached, and with any lazy conjugation or negation applied."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def in_jax_dtype(tensor: Tensor, x64: bool) -> Tensor:
    if (dtype := jax_dtype(tensor.dtype, x64)) == tensor.dtype:
        return tensor
    if not torch.equal((downcast := tensor.to(dtype)).to(tensor.dtype), tensor):
        raise x64_error(f"{tensor.dtype} with values past 32 bits")
    return downcast


def jax_dtype(dtype: torch.dtype, x64: bool) -> torch.dtype:
    """Return its dtype in JAX. Without x64, JAX would silently downcast floats, so those raise."""
    if not x64 and dtype in (torch.float64, torch.complex128):
        raise x64_error(dtype)
    return dtype if x64 else _TO_32_BITS.get(dtype, dtype)


def has_x64() -> bool:
    return bool(jax.enable_x64.value)


def x64_error(dtype: object) -> ValueError:
    return ValueError(
        f"an array of {dtype} cannot be converted, since JAX would truncate it to 32 bits; call "
        "jax.config.update('jax_enable_x64', True), or cast it yourself"
    )


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    converted: torch.dtype = getattr(torch, dtype.name)
    return converted


def is_floating(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def conjugate(tensor: Tensor) -> Tensor:
    """Convert a complex cotangent or gradient: JAX's convention is the conjugate of torch's."""
    return tensor.conj().resolve_conj() if tensor.is_complex() else tensor


def sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced elements of the tensor, at most about a thousand."""
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES | 1]
