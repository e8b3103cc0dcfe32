"""Which examples each batch holds, and how far a loader has come."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from twinspec.checks import check_format, check_integer
from twinspec.training._examples import BatchIndices
from twinspec.training._fingerprint import RawArray, digest

FORMAT = "gradtwin loader"
FORMAT_VERSION = 1


class BatchOrder(abc.ABC):
    """The order and the position of a `SeededLoader`, whose arguments it takes.

    Each side adds the loading itself.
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
        """The number of batches in an epoch."""
        full, rest = divmod(len(self.dataset), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self.epoch, self.batch
        for taken, batch in enumerate(self._fetch(self._index_batches(epoch, start)), start + 1):
            self.epoch, self.batch = divmod(epoch * len(self) + taken, len(self))
            yield batch

    def fingerprint(self, batches: int | None = None) -> str:
        """Load and hash the coming batches, without moving the loader.

        Args:
            batches: How many, which may span epochs. By default it is the rest of this epoch.

        Returns:
            What `fingerprint` gives for those batches.

        Examples:
            >>> from torch_impl.training import SeededLoader, fingerprint  # also in jax_impl.training
            >>> loader = SeededLoader(range(5), 2, seed=1)
            >>> loader.fingerprint() == fingerprint(*loader)
            True
        """
        count = len(self) - self.batch if batches is None else batches
        check_integer("batches", count)
        epochs = (self._index_batches(epoch, 0) for epoch in itertools.count(self.epoch))
        index_batches = itertools.islice(
            itertools.chain.from_iterable(epochs), self.batch, self.batch + count
        )
        return digest(self._fetch(index_batches), self._raw_array)

    def state_dict(self) -> dict[str, Any]:
        """Save the position, which holds for either framework and for any number of ranks.

        Returns:
            JSON data with the epoch, the index of the next batch, and the settings of the order.

        Examples:
            >>> from torch_impl.training import SeededLoader  # also in jax_impl.training
            >>> loader = SeededLoader(range(5), 2)
            >>> first = next(iter(loader))
            >>> loader.state_dict()["batch"]
            1
        """
        position = {"epoch": self.epoch, "batch": self.batch}
        return {"format": FORMAT, "format_version": FORMAT_VERSION} | self._settings() | position

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move to a saved position.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ValueError: If the dataset's length, `batch_size`, `seed`, `shuffle` or `drop_last` differs.

        Examples:
            >>> from torch_impl.training import SeededLoader  # also in jax_impl.training
            >>> SeededLoader(range(5), 2, seed=1).load_state_dict(SeededLoader(range(5), 2).state_dict())
            Traceback (most recent call last):
            ValueError: the state is from a loader whose seed was 0, not 1
        """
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
    def _fetch(self, index_batches: Iterable[BatchIndices]) -> Iterator[Any]:
        """Load the batch for each list of indices."""

    @staticmethod
    @abc.abstractmethod
    def _raw_array(leaf: Any) -> RawArray | None:
        """Read one of the framework's arrays as bytes, or return None for any other leaf."""

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "seed", "shuffle", "drop_last")
        return {"number of examples": len(self.dataset)} | {
            name: getattr(self, name) for name in names
        }

    def _index_batches(self, epoch: int, start: int) -> Iterator[BatchIndices]:
        # NumPy promises that a bit generator's raw stream stays as it is, but not `permutation`.
        keys, seeds = np.random.PCG64([epoch, self.seed]).random_raw((2, len(self.dataset)))
        order = np.argsort(keys, kind="stable") if self.shuffle else np.arange(len(keys))
        for batch in range(start, len(self)):
            local = order[batch * self.batch_size :][: self.batch_size][self.rank :: self.ranks]
            yield list(zip(local.tolist(), (seeds[local] >> 32).tolist(), strict=True))
