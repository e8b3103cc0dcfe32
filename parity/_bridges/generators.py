"""Saves and restores torch's global generator, so that a recomputation draws the same numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import UInt8
from torch import Tensor

_CPU_BYTES = len(torch.get_rng_state())
_CUDA_BYTES = 16  # a seed and an offset
STATE_BYTES = _CPU_BYTES + _CUDA_BYTES


def generator_state(tensors: Sequence[Tensor]) -> UInt8[Tensor, " bytes"]:
    """Return the CPU generator's state, followed by that of the tensors' GPU or by padding."""
    cpu, gpu = torch.get_rng_state(), _gpu_of(tensors)
    return torch.cat([cpu, torch.cuda.get_rng_state(gpu[0]) if gpu else cpu[:_CUDA_BYTES]])


def set_generator_state(state: UInt8[Tensor, " bytes"], tensors: Sequence[Tensor]) -> None:
    cpu, cuda = (part.to("cpu", copy=True) for part in state.split([_CPU_BYTES, _CUDA_BYTES]))
    torch.set_rng_state(cpu)
    for device in _gpu_of(tensors):
        torch.cuda.set_rng_state(cuda, device)


@contextmanager
def replaying_rng(state: UInt8[Tensor, " bytes"], tensors: Sequence[Tensor]) -> Iterator[None]:
    with torch.random.fork_rng(devices=_gpu_of(tensors)):
        set_generator_state(state, tensors)
        yield


def _gpu_of(tensors: Sequence[Tensor]) -> list[torch.device]:
    return [tensor.device for tensor in tensors[:1] if tensor.is_cuda]
