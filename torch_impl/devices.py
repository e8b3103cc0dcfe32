"""Which code path a tensor takes: a CPU's, or an accelerator's."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

__all__ = ["accelerator_paths"]

_is_simulated = False


@contextmanager
def accelerator_paths() -> Iterator[None]:
    """In this block, CPU tensors take the code paths of a GPU, so that those can be tested and counted.

    An accelerator gets fewer and larger operations, since each is a launch, and multiplies 16-bit
    factors as they are. A CPU gets operations that fit its cache. It holds for all threads.
    """
    global _is_simulated
    before, _is_simulated = _is_simulated, True
    try:
        yield
    finally:
        _is_simulated = before


def on_accelerator(tensor: Tensor) -> bool:
    return _is_simulated or not tensor.is_cpu


def multiplies_16_bits(tensor: Tensor) -> bool:
    """Only CUDA can multiply 16-bit factors into float32."""
    return _is_simulated or tensor.is_cuda
