"""Chooses the device on which a check runs torch.

It is the one that the user chose, or else that of the model, or else that of the inputs. Torch's default
device is left alone, so that code which forgets a `device=` fails as it would in real use.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from parity._frameworks import is_imported
from parity._isolation.captured import reachable

_CHOSEN: ContextVar[str | None] = ContextVar("chosen", default=None)
_OF_INPUTS: ContextVar[tuple[str, ...]] = ContextVar("of_inputs", default=())


def current_device() -> str:
    """Get the device that was chosen for the checks, so that a twin can add cases that need a GPU.

    Returns:
        The device of the innermost `on_device` block, or "cpu" outside any.

    Examples:
        >>> from parity import current_device
        >>> current_device()
        'cpu'
    """
    return _CHOSEN.get() or "cpu"


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """Run the torch side of every check in a `with` block on a device.

    Without it, a check runs where its model is, or else where its inputs are.

    On a GPU, TF32 is disabled inside the block, because the tolerances assume full float32 products.
    JAX's preallocation of GPU memory is disabled too, unless `XLA_PYTHON_CLIENT_PREALLOCATE` is set or
    JAX has already started. JAX always uses its own default device, at full precision. A twin's torch
    reference stays on the CPU.

    Args:
        device: A torch device's name, such as "cpu", "cuda", "cuda:1" or "mps".

    Yields:
        None. The previous settings are restored when the block ends.

    Raises:
        ValueError: If the device is unknown, or torch does not find it.

    Examples:
        >>> import numpy as np, torch
        >>> from parity import check_gradients, on_device
        >>> with on_device("cuda" if torch.cuda.is_available() else "cpu"):
        ...     check_gradients(torch.tanh, np.linspace(-1, 1, 4)).verdict
        'agree'
    """
    if device != "cpu":
        _require(device)
    with _sharing_gpus([str(device)]), ExitStack() as stack:
        stack.callback(_CHOSEN.reset, _CHOSEN.set(str(device)))
        yield


@contextmanager
def placed_like(args: Any, owners: Any) -> Iterator[None]:
    """The scope of a check with these arguments. `owners` are its functions and models."""
    devices = _devices_in(args)
    with _sharing_gpus([*devices, *_devices_in(owners)]), ExitStack() as stack:
        stack.callback(_OF_INPUTS.reset, _OF_INPUTS.set(devices))
        yield


def device_for(owner: Any, *, is_model: bool) -> str:
    """Where to run a model, or a function. What a function captures counts if no input is a tensor."""
    own = _devices_in(owner) if is_model or not _OF_INPUTS.get() else ()
    return _CHOSEN.get() or next((x for x in (*own, *_OF_INPUTS.get()) if x != "cpu"), "cpu")


def keeps_devices(devices: Iterable[str] | None = None) -> bool:
    """Whether tensors, by default the inputs, are spread on purpose, as lengths on the CPU are."""
    return len(set(_OF_INPUTS.get() if devices is None else devices)) > 1 and not _CHOSEN.get()


def has_float64(device: str) -> bool:
    """Apple's MPS has none."""
    import torch

    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def _devices_in(root: Any) -> tuple[str, ...]:
    if not is_imported("torch"):
        return ()
    import torch

    if not (torch.cuda.is_available() or torch.accelerator.is_available()):
        return ()
    tensors = (x for x in reachable([root]) if isinstance(x, torch.Tensor) and not x.is_meta)
    return tuple(dict.fromkeys(str(tensor.device) for tensor in tensors))


def _require(device: str) -> None:
    import torch

    try:
        found = torch.device(device)
        module = torch.get_device_module(found)
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {device!r}; pass one such as 'cpu', 'cuda' or 'mps'") from None
    if not module.is_available() or (found.index and found.index >= module.device_count()):
        raise ValueError(f"device is {device!r}, but torch finds no GPU of that name")


@contextmanager
def _sharing_gpus(devices: Iterable[str]) -> Iterator[None]:
    with ExitStack() as stack:
        if any(device.startswith("cuda") for device in devices):
            # JAX would otherwise preallocate most of the GPU's memory.
            if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
                os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
                stack.callback(os.environ.pop, "XLA_PYTHON_CLIENT_PREALLOCATE")
            stack.enter_context(_without_tf32())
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
