"""Lends JAX's memory to torch code, which must not write to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # its documented import path

from parity._backends.torch_widening import memory_of, written_by
from parity._interop.dlpack import sample
from parity._interop.generators import generator_state, set_generator_state

ResultT = TypeVar("ResultT")

_SMALL = 1 << 16  # bytes, up to which a copy costs no more than the checks


class Borrower:
    """Runs one piece of torch code again and again, and gives it copies of what it writes to.

    Its first run is watched, to learn that before any harm is done.

    Attributes:
        written: The tensors that it writes to, by index.
    """

    def __init__(self) -> None:
        self.written: set[int] = set()
        self._is_known = False

    def run(self, work: Callable[[list[Tensor]], ResultT], tensors: Sequence[Tensor]) -> ResultT:
        lent = {i: x for i, x in enumerate(tensors) if is_large(x) and i not in self.written}
        if not lent:
            return work([tensor.clone() for tensor in tensors])
        given = [x if index in lent else x.clone() for index, x in enumerate(tensors)]
        spoiled: set[int] = set()
        if self._is_known:
            result = work(given)
        else:
            state, samples = generator_state(tensors), {i: _bits(x) for i, x in lent.items()}
            try:
                # Under a dispatch mode `torch.compile` would skip a function, and go on skipping it.
                with torch.compiler.set_stance("force_eager"), _Watcher(lent):
                    result = work(given)
            except _Write as write:
                self.written |= write.indices
                set_generator_state(state, tensors)
                return self.run(work, tensors)
            spoiled = {i for i, x in lent.items() if not torch.equal(_bits(x), samples[i])}
        self._is_known = True
        if spoiled := spoiled | {index for index, tensor in lent.items() if tensor._version}:
            self.written |= spoiled
            raise RuntimeError(
                "the torch function has overwritten the JAX array behind an argument, with a write "
                "that its first call did not make, or made outside torch; make it write to a clone"
            )
        return result


def is_large(tensor: Tensor) -> bool:
    return tensor.nbytes > _SMALL


def _bits(tensor: Tensor) -> Tensor:
    """Of a sample. Unlike the numbers, they are equal to themselves where those are NaN."""
    return sample(tensor).clone(memory_format=torch.contiguous_format).view(torch.uint8)


class _Write(BaseException):
    """No `Exception`, so that the code which it stops does not catch it."""

    def __init__(self, indices: set[int]) -> None:
        self.indices = indices


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, lent: Mapping[int, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memories = {index: memory_of(tensor) for index, tensor in lent.items()}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_by(op, args, kwargs or {}) if hasattr(op, "_schema") else []
        targets = set(map(memory_of, written))
        if indices := {index for index, memory in self._memories.items() if memory in targets}:
            raise _Write(indices)
        return op(*args, **(kwargs or {}))
