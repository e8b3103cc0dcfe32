"""What a model has written, and its file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinspec.checks import check_format
from twinspec.files import check_seal, write_sealed

FORMAT = "gradtwin model memory"
FORMAT_VERSION = 1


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
        arrays = {name: x.detach().cpu().contiguous().clone() for name, x in self._arrays().items()}
        notes = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
        notes |= {"model": self.model, "fingerprint": self.fingerprint}
        write_sealed(Path(path), partial(safetensors.torch.save, arrays), notes)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Memory":
        stores: dict[str, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                check_format(notes := file.metadata(), FORMAT, FORMAT_VERSION)
                for key in list(file.keys()):
                    store, _, name = key.partition("/")
                    # A copy, since the file may be replaced while the memory is in use.
                    stores.setdefault(store, {})[name] = file.get_tensor(key).to(device, copy=True)
            check_seal(Path(path), notes)
            return cls(stores, notes["model"], notes["fingerprint"])
        except (KeyError, SafetensorError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None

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
