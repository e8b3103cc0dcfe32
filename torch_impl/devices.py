"""Chooses between the code paths for a CPU and for an accelerator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

__all__ = ["accelerator_paths"]

_is_simulated = False


@contextmanager
def accelerator_paths() -> Iterator[None]:
    """Makes CPU tensors take a GPU's code paths within the block, so that those can be tested.

    On an accelerator the components use fewer and larger operators, since each is a kernel launch,
    and do not upcast 16-bit factors before a matrix product. On a CPU they use operators whose data
    fits in the cache. The setting applies to all threads, and is restored when the block ends.

    Yields:
        None. Use it in a `with` statement.

    Examples:
        The two paths agree up to rounding.

        >>> import torch
        >>> from torch_impl.devices import accelerator_paths
        >>> from torch_impl.memory import NeuralMemory
        >>> with torch.random.fork_rng(devices=[]):
        ...     _ = torch.manual_seed(0)
        ...     layer, x = NeuralMemory(8, chunk_size=4), torch.randn(2, 32, 8)
        >>> with accelerator_paths():
        ...     y = layer(x)[0]
        >>> torch.allclose(y, layer(x)[0], atol=1e-4)
        True
    """
    global _is_simulated
    before, _is_simulated = _is_simulated, True
    try:
        yield
    finally:
        _is_simulated = before


def on_accelerator(tensor: Tensor) -> bool:
    """Returns whether `tensor` takes an accelerator's code paths."""
    return _is_simulated or not tensor.is_cpu


def multiplies_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the device can multiply factors of `dtype` into float32 without upcasting them."""
    if device.type != "cuda":
        return _is_simulated
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)


def float64_device(device: torch.device) -> torch.device:
    """Returns `device`, or the CPU if it has no float64, as Apple's MPS has not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


def to_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()
