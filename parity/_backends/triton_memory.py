"""The memory of one launch of a Triton kernel, in which no access can leave its argument.

A pointer is no real address. Its top bits number the argument, and the rest count bytes of the type
that the kernel was written for. So the same arithmetic works on memory that holds float64.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity._backends.torch_operators import whole_storage
from parity._core.arrays import Array, precision_named
from parity._core.kernels import OutOfBoundsError, UninterpretableError, is_unwritten
from parity._core.program import Frame, Node

_OFFSET_BITS = 48  # a real address has no higher bit
_ORIGIN = 1 << _OFFSET_BITS - 1  # leaves room for an offset below 0
_RAW = {1: torch.uint8, 2: torch.int16}


@dataclass(eq=False)
class Storage:
    """A tensor's whole storage, on the host. `node` is its current state in a recording."""

    tensor: Tensor
    host: Tensor
    node: Node | None = None
    is_written: bool = False


@dataclass
class Buffer:
    """One tensor argument.

    Attributes:
        values: Its whole storage.
        itemsize: Of the dtype that the kernel was written for.
        accesses: In a recording, the elements that were loaded or stored, and a stack that did so.
    """

    name: str
    tensor: Tensor
    storage: Storage
    values: Array
    itemsize: int
    accesses: dict[str, tuple[Array, list[Frame]]] = field(default_factory=dict)

    @property
    def elements(self) -> Array:
        """Which elements of the storage belong to the argument."""
        x, found = self.tensor, np.zeros(len(self.values), bool)
        np.lib.stride_tricks.as_strided(found[int(x.storage_offset()) :], x.shape, x.stride())[
            ...
        ] = True
        return found


class Access(NamedTuple):
    """The lanes of a load or store that go to one buffer, and the element of each."""

    buffer: Buffer
    lanes: Array
    at: Array
    dtype: np.dtype[Any]  # as which the storage is read

    def read(self, storage: Array, other: Array) -> Array:
        result = np.array(np.broadcast_to(other, self.lanes.shape))
        result[self.lanes] = storage.reshape(-1).view(self.dtype)[self.at]
        return result

    def write(self, storage: Array, values: Array, combine: np.ufunc | None = None) -> Array:
        memory, values = storage.view(self.dtype), values[self.lanes].astype(self.dtype)
        if combine is None:
            memory[self.at] = values
        else:
            combine.at(memory, self.at, values)
        return storage


class Memory:
    """`stack` gives the calls that lead to the running operation."""

    def __init__(self, stack: Callable[[], list[Frame]], *, tracks_accesses: bool) -> None:
        self._stack, self._tracks_accesses = stack, tracks_accesses
        self.buffers: list[Buffer] = []
        self.storages: dict[Any, Storage] = {}

    def add(self, name: str, tensor: Tensor, itemsize: int) -> int:
        """Returns the pointer to the tensor's first element."""
        key = tensor.untyped_storage()
        if key not in self.storages:
            self.storages[key] = Storage(tensor, whole_storage(tensor).cpu())
        host = self.storages[key].host
        raw = host.view(_RAW.get(host.itemsize, host.dtype)).numpy()
        values = raw.view(numpy_dtype(tensor.dtype))
        self.buffers.append(Buffer(name, tensor, self.storages[key], values, itemsize))
        offset = int(tensor.storage_offset()) * itemsize
        return (len(self.buffers) << _OFFSET_BITS) + _ORIGIN + offset

    def locate(
        self, operation: str, pointers: Array, mask: Array, dtype: np.dtype[Any]
    ) -> Iterator[Access]:
        """Where the unmasked pointers to elements of `dtype` lead.

        Raises:
            OutOfBoundsError: If one leads outside its argument's storage.
        """
        numbers, mask = pointers >> _OFFSET_BITS, np.broadcast_to(mask, pointers.shape)
        for number in np.flatnonzero(np.bincount(numbers[mask].astype(int).ravel())):
            if not 0 < number <= len(self.buffers):
                raise UninterpretableError("it uses a pointer that is not one of its arguments")
            buffer, lanes = self.buffers[number - 1], mask & (numbers == number)
            offsets = pointers[lanes].astype(np.int64) - ((int(number) << _OFFSET_BITS) + _ORIGIN)
            is_widened = buffer.values.itemsize != buffer.itemsize
            if is_widened and (dtype.itemsize != buffer.itemsize or dtype.kind in "biu"):
                raise TypeError("it reads the bits of a float")
            real = buffer.values.dtype if is_widened else dtype
            access = Access(buffer, lanes, offsets // dtype.itemsize, real)
            self._check(operation, access)
            yield access

    def partial_accesses(self) -> Iterator[list[Frame]]:
        """The loads and stores that took other elements than their argument's, or not all of them.

        Labels or lengths may rightly decide that, so beside integers only unwritten memory counts.
        """
        has_integers = any(buffer.values.dtype.kind in "biu" for buffer in self.buffers)
        for operation in ("store", "load"):
            for buffer in (one for one in self.buffers if operation in one.accesses):
                touched, stack = buffer.accesses[operation]
                is_suspect = not has_integers or is_unwritten(buffer.values).any()
                if is_suspect and (touched != buffer.elements).any():
                    yield stack

    def write_back(self) -> None:
        for storage in self.storages.values():
            if storage.is_written and storage.host.device != storage.tensor.device:
                whole_storage(storage.tensor).copy_(storage.host)

    def _check(self, operation: str, access: Access) -> None:
        buffer, _, index, dtype = access
        size = buffer.values.nbytes // dtype.itemsize
        if index.min() < 0 or index.max() >= size:
            outside = index[(index < 0) | (index >= size)]
            raise OutOfBoundsError(
                operation,
                f"reaches element {outside[0]} of `{buffer.name}`, whose storage has {size}; "
                f"{len(outside)} of its {math.prod(access.lanes.shape)} lanes are outside and unmasked",
                self._stack(),
            )
        if self._tracks_accesses and size == len(buffer.values):
            if operation not in buffer.accesses:
                buffer.accesses[operation] = np.zeros(size, bool), self._stack()
            buffer.accesses[operation][0][index] = True


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return precision_named(name) if dtype.is_floating_point else np.dtype(name)
