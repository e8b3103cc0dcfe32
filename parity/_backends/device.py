"""Where the checks run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
            stack.enter_context(_without_tf32())
        stack.callback(_CURRENT.reset, _CURRENT.set(device))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Through both of torch's sets of flags, since reading the older raises if they disagree."""
    import torch

    backends: Any = torch.backends
    newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with ExitStack() as stack:
        for flags in (*newer, backends.mkldnn.matmul):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with suppress(RuntimeError):  # the caller has mixed the two already
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for flags in newer:
            flags.fp32_precision = "ieee"
        yield
