"""Where the checks run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, get_args

Device = Literal["cpu", "cuda"]

_CURRENT: ContextVar[Device] = ContextVar("device", default="cpu")


def current_device() -> Device:
    """That of the enclosing `on_device`, for twins that have checks for a GPU alone."""
    return _CURRENT.get()


@contextmanager
def on_device(device: Device) -> Iterator[None]:
    """Run the checks in this block with torch on that device. A twin's reference stays on the CPU.

    On a GPU, float32 products would be rounded to TF32's 10 bits, which no tolerance here allows for.
    So that is switched off. JAX uses its own default device, always at full precision.
    """
    if device not in get_args(Device):
        raise ValueError(f"device is {device!r}; choose from {get_args(Device)}")
    with ExitStack() as stack:
        if device == "cuda":
            import torch

            if not torch.cuda.is_available():
                raise ValueError("device is 'cuda', but torch finds no GPU")
            # JAX would take most of the memory.
            if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
                os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
                stack.callback(os.environ.pop, "XLA_PYTHON_CLIENT_PREALLOCATE")
            backends: Any = torch.backends
            for flags in backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn:
                stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
                flags.fp32_precision = "ieee"
        stack.callback(_CURRENT.reset, _CURRENT.set(device))
        yield
