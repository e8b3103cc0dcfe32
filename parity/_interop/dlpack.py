"""One array crossing by DLPack. Both sides then hold the same memory, if its layout allows."""

import functools
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

# What a result may hold beside arrays. Any other object could hide one, and its gradient.
PLAIN_VALUES = (bool, int, float, complex, str, bytes)

_SAMPLES = 512
_NARROWER = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def to_jax(tensor: Tensor) -> jax.Array:
    array: jax.Array = jax.dlpack.from_dlpack(in_jax_dtype(plain(tensor), has_x64()).contiguous())
    return array


def to_tensor(array: jax.Array) -> Tensor:
    """Waits until JAX has computed it. One that lies on several devices is gathered on the first."""
    if array.sharding.num_devices > 1:
        array = jax.device_put(array, min(array.devices(), key=lambda device: device.id))
    return from_dlpack(array)


def plain(tensor: Tensor) -> Tensor:
    """Dense, outside autograd, and with no conjugation or negation pending."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def in_jax_dtype(tensor: Tensor, x64: bool) -> Tensor:
    if (dtype := jax_dtype(tensor.dtype, x64)) == tensor.dtype:
        return tensor
    if not torch.equal((narrow := tensor.to(dtype)).to(tensor.dtype), tensor):
        raise needs_x64(f"{tensor.dtype} with values past 32 bits")
    return narrow


def jax_dtype(dtype: torch.dtype, x64: bool) -> torch.dtype:
    """Outside x64 mode JAX would narrow any array in silence. Only integers that fit may be."""
    if not x64 and dtype in (torch.float64, torch.complex128):
        raise needs_x64(dtype)
    return dtype if x64 else _NARROWER.get(dtype, dtype)


def has_x64() -> bool:
    return bool(jax.enable_x64.value)


def needs_x64(dtype: object) -> ValueError:
    return ValueError(
        f"an array of {dtype} cannot cross, since JAX would cut it to 32 bits; call "
        "jax.config.update('jax_enable_x64', True), or cast it yourself"
    )


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jax.numpy.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def is_floating(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def conjugate(tensor: Tensor) -> Tensor:
    """JAX's complex gradient is the conjugate of torch's, on the way in and on the way out."""
    return tensor.conj().resolve_conj() if tensor.is_complex() else tensor


def sample(tensor: Tensor) -> Tensor:
    """A few hundred of its elements, spread over it."""
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES | 1]
