"""Selects the device on which the checks run torch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, get_args

Device = Literal["cpu", "cuda"]

_CURRENT: ContextVar[Device] = ContextVar("device", default="cpu")


def current_device() -> Device:
    """Get the device on which checks run torch, so that a twin can add cases that need a GPU.

    Returns:
        The device of the innermost `on_device` block, or "cpu" outside any.

    Examples:
        >>> from parity import current_device
        >>> current_device()
        'cpu'
    """
    return _CURRENT.get()


@contextmanager
def on_device(device: Device) -> Iterator[None]:
    """Run the torch side of every check in a `with` block on a device.

    On "cuda", TF32 is disabled inside the block, because the tolerances assume full float32 products.
    JAX's preallocation of GPU memory is disabled too, unless `XLA_PYTHON_CLIENT_PREALLOCATE` is set or
    JAX has already started. JAX always uses its own default device, at full precision. A twin's torch
    reference stays on the CPU.

    Args:
        device: "cpu" or "cuda".

    Yields:
        None. The previous settings are restored when the block ends.

    Raises:
        ValueError: If the device is unknown, or is "cuda" and torch finds no GPU.

    Examples:
        >>> import numpy as np, torch
        >>> from parity import check_gradients, on_device
        >>> with on_device("cuda" if torch.cuda.is_available() else "cpu"):
        ...     check_gradients(torch.tanh, np.linspace(-1, 1, 4)).verdict
        'agree'
    """
    if device not in get_args(Device):
        raise ValueError(f"device is {device!r}; choose from {get_args(Device)}")
    with ExitStack() as stack:
        if device == "cuda":
            import torch

            if not torch.cuda.is_available():
                raise ValueError("device is 'cuda', but torch finds no GPU")
            # JAX would otherwise preallocate most of the GPU's memory.
            if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
                os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
                stack.callback(os.environ.pop, "XLA_PYTHON_CLIENT_PREALLOCATE")
            stack.enter_context(_without_tf32())
        stack.callback(_CURRENT.reset, _CURRENT.set(device))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Set both of torch's TF32 APIs, since reading the older one raises if they disagree."""
    import torch

    backends: Any = torch.backends
    newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with ExitStack() as stack:
        for flags in (*newer, backends.mkldnn.matmul):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with suppress(RuntimeError):  # the caller has already mixed the two APIs
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for flags in newer:
            flags.fp32_precision = "ieee"
        yield
