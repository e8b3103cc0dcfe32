"""Which examples each batch holds, and how far a loader has come."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from twinspec.checks import check_format, check_integer
from twinspec.training._examples import Ticket
from twinspec.training._fingerprint import RawArray, digest

FORMAT = "gradtwin loader"
FORMAT_VERSION = 1


class BatchOrder(abc.ABC):
    """A loader, less the fetching. A loop over it runs from its position to the end of the epoch.

    Args:
        dataset: Anything with a length and integer indices.
        batch_size: Of the whole batch, over all ranks.
        seed: Decides each epoch's order, and the random state in which each example is made.
        workers: Processes that make batches ahead. They change no batch.
        collate: From a list of examples to a batch. By default, their leaves are stacked.
        rank: This process takes the examples `rank::ranks` of every batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"dataset is a {type(dataset).__name__}; it needs a length and indices")
        check_integer("ranks", ranks, 1)
        check_integer("rank", rank, 0, ranks - 1)
        check_integer("batch_size", batch_size, ranks)
        check_integer("seed", seed)
        check_integer("workers", workers)
        self.dataset, self.workers, self.collate = dataset, workers, collate
        self.rank, self.ranks = rank, ranks
        self.batch_size, self.seed = int(batch_size), int(seed)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.epoch, self.batch = 0, 0
        if not len(self):
            raise ValueError(
                f"dataset has {len(dataset)} examples, too few for a batch of {batch_size}"
            )
        if not drop_last and 0 < (rest := len(dataset) % batch_size) < ranks:
            raise ValueError(
                f"the last batch has {rest} examples, too few for {ranks} ranks; pass drop_last=True"
            )

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self.epoch, self.batch
        for taken, batch in enumerate(self._fetch(self._tickets(epoch, start)), start + 1):
            self.epoch, self.batch = divmod(epoch * len(self) + taken, len(self))
            yield batch

    def fingerprint(self, batches: int | None = None) -> str:
        """SHA-256 of the next batches, by default up to the epoch's end. The loader does not move."""
        count = len(self) - self.batch if batches is None else batches
        check_integer("batches", count)
        epochs = (self._tickets(epoch, 0) for epoch in itertools.count(self.epoch))
        tickets = itertools.islice(
            itertools.chain.from_iterable(epochs), self.batch, self.batch + count
        )
        return digest(self._fetch(tickets), self._raw)

    def state_dict(self) -> dict[str, Any]:
        """The position, in JSON's types. It holds for either side, and for any number of ranks."""
        position = {"epoch": self.epoch, "batch": self.batch}
        return {"format": FORMAT, "format_version": FORMAT_VERSION} | self._settings() | position

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_format(state_dict, FORMAT, FORMAT_VERSION)
        for name, value in self._settings().items():
            if state_dict.get(name) != value:
                raise ValueError(
                    f"the state is from a loader whose {name} was {state_dict.get(name)}, not {value}"
                )
        check_integer("the state's epoch", state_dict.get("epoch"))
        check_integer("the state's batch", state_dict.get("batch"), 0, len(self) - 1)
        self.epoch, self.batch = state_dict["epoch"], state_dict["batch"]

    @abc.abstractmethod
    def _fetch(self, tickets: Iterable[Ticket]) -> Iterator[Any]:
        """A batch for each ticket."""

    @staticmethod
    @abc.abstractmethod
    def _raw(leaf: Any) -> RawArray | None:
        """The framework's own array as bytes."""

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "seed", "shuffle", "drop_last")
        return {"number of examples": len(self.dataset)} | {
            name: getattr(self, name) for name in names
        }

    def _tickets(self, epoch: int, start: int) -> Iterator[Ticket]:
        # NumPy promises that a bit generator's raw stream stays as it is, but not `permutation`.
        keys, seeds = np.random.PCG64([epoch, self.seed]).random_raw((2, len(self.dataset)))
        order = np.argsort(keys, kind="stable") if self.shuffle else np.arange(len(keys))
        for batch in range(start, len(self)):
            share = order[batch * self.batch_size :][: self.batch_size][self.rank :: self.ranks]
            yield list(zip(share.tolist(), (seeds[share] >> 32).tolist(), strict=True))
