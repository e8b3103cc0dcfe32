"""What a torch function changes besides its results: torch's generator, and its modules' buffers.

XLA may drop, merge or repeat a call without effects, so it must be told of them. A recomputation for the
backward pass must draw the same numbers again, and must update no buffer a second time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import UInt8
from torch import Tensor, nn

from parity._frameworks.torch_internals import TorchDispatchMode, version_of

_CPU_BYTES = len(torch.get_rng_state())
_DEVICE_BYTES = 64  # room for an accelerator's state, of which CUDA's takes 16
STATE_BYTES = _CPU_BYTES + _DEVICE_BYTES


class Effects:
    """Watches one call, from when it is created.

    Attributes:
        state: The CPU generator's state at that time, followed by that of `device` and by padding.
    """

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self._modules, self._device = modules, device
        self.state, self._buffers = generator_state(device), _buffer_versions(modules)

    def has_drawn(self) -> bool:
        """Whether the generator has moved, which another thread may also have caused."""
        return not torch.equal(self.state, generator_state(self._device))

    def has_updated(self) -> bool:
        return self._buffers != _buffer_versions(self._modules)


class DrawDetector(TorchDispatchMode):
    """Finds whether this thread draws random numbers, at the cost of a slow call."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.may_draw = False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        # Attention has the tag for its dropout, whose rate is mostly 0.
        self.may_draw |= is_seeded and "attention" not in str(op)
        return op(*args, **(kwargs or {}))


def generator_state(device: torch.device) -> UInt8[Tensor, " bytes"]:
    parts = [torch.get_rng_state()]
    if device.type != "cpu":
        parts.append(torch.get_device_module(device).get_rng_state(device))
    return nn.functional.pad(state := torch.cat(parts), (0, STATE_BYTES - len(state)))


@contextmanager
def replaying(state: UInt8[Tensor, " bytes"], device: torch.device) -> Iterator[None]:
    """Draw from an earlier state of the generators, and then go on from the present one."""
    present = generator_state(device)
    _set_state(state, device)
    try:
        yield
    finally:
        _set_state(present, device)


@contextmanager
def keeping_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Give the modules that are training copies of their buffers, which are dropped afterwards."""
    own = [
        (m, name, x) for m in modules if m.training for name, x in m.named_buffers(recurse=False)
    ]
    for module, name, buffer in own:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in own:
            setattr(module, name, buffer)


def _buffer_versions(modules: Sequence[nn.Module]) -> list[tuple[int, int]]:
    buffers = (x for module in modules if module.training for x in module.buffers(recurse=False))
    return [(id(buffer), version_of(buffer)) for buffer in buffers]


def _set_state(state: UInt8[Tensor, " bytes"], device: torch.device) -> None:
    torch.set_rng_state(state[:_CPU_BYTES].to("cpu", copy=True))
    if device.type != "cpu":
        module = torch.get_device_module(device)
        size = len(module.get_rng_state(device))
        module.set_rng_state(state[_CPU_BYTES:][:size].to("cpu", copy=True), device)
