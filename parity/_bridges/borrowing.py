"""Shares JAX's memory with torch code, which must not write to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from parity._backends.torch_widening import mutated_arguments, storage_address
from parity._bridges.dlpack import sample
from parity._bridges.generators import generator_state, set_generator_state
from parity._frameworks.torch_internals import TorchDispatchMode

ResultT = TypeVar("ResultT")

_MAX_COPIED_BYTES = 1 << 16  # up to this size, a copy costs no more than the checks


class Borrower:
    """Runs one piece of torch code repeatedly, and gives it copies of the tensors that it mutates.

    The first call runs under a dispatch mode, which detects a write before it happens.

    Attributes:
        written: The indices of the tensors that the code writes to.
    """

    def __init__(self) -> None:
        self.written: set[int] = set()
        self._has_run = False

    def run(self, work: Callable[[list[Tensor]], ResultT], tensors: Sequence[Tensor]) -> ResultT:
        shared = {i: x for i, x in enumerate(tensors) if is_large(x) and i not in self.written}
        if not shared:
            return work([tensor.clone() for tensor in tensors])
        arguments = [x if index in shared else x.clone() for index, x in enumerate(tensors)]
        overwritten: set[int] = set()
        if self._has_run:
            result = work(arguments)
        else:
            state, samples = (
                generator_state(tensors),
                {i: _sample_bytes(x) for i, x in shared.items()},
            )
            try:
                # Under a dispatch mode `torch.compile` would skip a function, and go on skipping it.
                with torch.compiler.set_stance("force_eager"), _WriteDetector(shared):
                    result = work(arguments)
            except _WriteDetected as write:
                self.written |= write.indices
                set_generator_state(state, tensors)
                return self.run(work, tensors)
            overwritten = {
                i for i, x in shared.items() if not torch.equal(_sample_bytes(x), samples[i])
            }
        self._has_run = True
        if overwritten := overwritten | {
            index for index, tensor in shared.items() if tensor._version
        }:
            self.written |= overwritten
            raise RuntimeError(
                "the torch function has overwritten the JAX array behind an argument, with a write "
                "that its first call did not make, or made outside torch; make it write to a clone"
            )
        return result


def is_large(tensor: Tensor) -> bool:
    return tensor.nbytes > _MAX_COPIED_BYTES


def _sample_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of a sample, which compare equal even where the values are NaN."""
    return sample(tensor).clone(memory_format=torch.contiguous_format).view(torch.uint8)


class _WriteDetected(BaseException):
    """Not an `Exception`, so that the code which it interrupts does not catch it."""

    def __init__(self, indices: set[int]) -> None:
        self.indices = indices


class _WriteDetector(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, shared: Mapping[int, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {index: storage_address(tensor) for index, tensor in shared.items()}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = mutated_arguments(op, args, kwargs or {}) if hasattr(op, "_schema") else []
        targets = set(map(storage_address, written))
        if indices := {index for index, memory in self._storages.items() if memory in targets}:
            raise _WriteDetected(indices)
        return op(*args, **(kwargs or {}))
