"""What a model has written, and its file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from torch_impl.hf._files import read_memory, write_memory


@dataclass(frozen=True, eq=False)
class Memory:
    """One memory for each source of a `write`.

    Attributes:
        stores: Each store's arrays by name. Their first axis is the sources.
        model: The name of the model that wrote it.
        fingerprint: That of the model's weights at the time.
        writer: Lets that very model go on using it while it trains. It is not saved.
    """

    stores: dict[str, dict[str, Tensor]] = field(repr=False)
    model: str
    fingerprint: str
    writer: object = field(default=None, repr=False)

    def __len__(self) -> int:
        return max((len(x) for x in self._arrays().values()), default=1)

    def select(self, rows: Sequence[int] | Tensor) -> "Memory":
        """The memories of these sources, in this order."""
        index = torch.as_tensor(rows).reshape(-1)
        return self._map(lambda x: x[index.to(x.device)])

    def only(self, *stores: str) -> "Memory":
        """With all other stores empty."""
        if strays := set(stores) - set(self.stores):
            raise ValueError(
                f"the memory has no store {min(strays)!r}; it holds {list(self.stores)}"
            )
        return replace(self, stores={name: self.stores[name] for name in stores})

    def detach(self) -> "Memory":
        return self._map(Tensor.detach)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file."""
        write_memory(Path(path), self._arrays(), self.model, self.fingerprint)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Memory":
        return cls(*read_memory(Path(path), device))

    def _arrays(self) -> dict[str, Tensor]:
        return {
            f"{store}/{name}": x for store, held in self.stores.items() for name, x in held.items()
        }

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Memory":
        stores = {
            store: {name: change(x) for name, x in held.items()}
            for store, held in self.stores.items()
        }
        return replace(self, stores=stores)
