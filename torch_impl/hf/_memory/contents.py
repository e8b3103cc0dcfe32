"""The contents of a written memory."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from torch_impl.hf._memory.files import read_memory, write_memory


@dataclass(frozen=True, eq=False)
class Memory:
    """What `MemoryModel.write` has written: a batch of memories, one for each source.

    `len(memory)` is the number of sources. A model accepts a memory only if its weights have the same
    fingerprint, so write it again after further training.

    Attributes:
        stores: The tensors, as `stores[store][name]`. The first axis of each is the source.
        model: The name of the model that wrote the memory.
        fingerprint: A hash of that model's weights, at the time of writing.

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import Memory, attach_memory
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
        >>> memory = attach_memory(base).write(torch.tensor([[7, 1, 27], [8, 1, 28]])).detach()
        >>> len(memory), list(memory.stores)
        (2, ['neural', 'slots', 'adapter'])
        >>> memory.select([1]).only("slots").save("notes.safetensors")
        >>> loaded = Memory.load("notes.safetensors")
        >>> len(loaded), list(loaded.stores)
        (1, ['slots'])
    """

    stores: dict[str, dict[str, Tensor]] = field(repr=False)
    model: str
    fingerprint: str

    def __len__(self) -> int:
        return max((len(x) for x in self._arrays().values()), default=1)

    def select(self, rows: Sequence[int] | Tensor) -> "Memory":
        """Pick the memories of some sources.

        Args:
            rows: The indices of the sources. They may repeat.

        Returns:
            A memory with one entry for each index, in that order.
        """
        index = torch.as_tensor(rows).reshape(-1)
        return self._map(lambda x: x[index.to(x.device)])

    def only(self, *stores: str) -> "Memory":
        """Keep some stores and empty the others, to measure what each contributes.

        With `recall="meaning"`, a memory that lacks a store bypasses the read policy: all of its
        remaining stores are read at every position.

        Args:
            *stores: The names of the stores to keep.

        Returns:
            A memory that shares those stores' tensors.

        Raises:
            ValueError: If the memory does not hold one of them.
        """
        if unknown := set(stores) - set(self.stores):
            raise ValueError(
                f"the memory has no store {min(unknown)!r}; it holds {list(self.stores)}"
            )
        return replace(self, stores={name: self.stores[name] for name in stores})

    def detach(self) -> "Memory":
        """Detach the tensors from the autograd graph of the write.

        Returns:
            A memory with the same values, through which no gradient flows.
        """
        return self._map(Tensor.detach)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the memory to a safetensors file, with its fingerprint and a checksum.

        Args:
            path: The file to write. An existing one is replaced atomically.
        """
        write_memory(Path(path), self._arrays(), self.model, self.fingerprint)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Memory":
        """Read a file that `save` wrote.

        Args:
            path: The file to read.
            device: Where to put the tensors.

        Returns:
            The memory, for use with a model whose weights are those that wrote it.

        Raises:
            ValueError: If the file is damaged or is not a memory.
        """
        return cls(*read_memory(Path(path), device))

    def _arrays(self) -> dict[str, Tensor]:
        return {
            f"{store}/{name}": x
            for store, stored in self.stores.items()
            for name, x in stored.items()
        }

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Memory":
        stores = {
            store: {name: function(x) for name, x in stored.items()}
            for store, stored in self.stores.items()
        }
        return replace(self, stores=stores)
