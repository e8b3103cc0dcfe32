"""A loader whose batches depend on its seed alone, and their fingerprint."""

import collections
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from twinspec.training import BatchIndices, BatchOrder, RawArray, digest, make_batch, stack_examples

_PREFETCH = 2  # batches for each worker
_worker_state: dict[str, Callable[[BatchIndices], Any]] = {}


class SeededLoader(BatchOrder):
    """A resumable data loader whose batches depend on its seed alone.

    The PyTorch and JAX loaders give the same values, with any number of workers. This one gives
    NumPy arrays. Each example is loaded under its own seed for Python's, NumPy's and torch's
    global generators, which are restored afterwards.

    A loop runs from the loader's position to the end of the epoch. `state_dict()` and
    `load_state_dict()` save and restore that position, and `fingerprint()` hashes the coming
    batches without moving it.

    Args:
        dataset: Anything with a length and integer indices.
        batch_size: The size of the global batch, over all ranks.
        seed: Decides each epoch's order, and the random state in which each example is loaded.
        shuffle: Whether to shuffle in each epoch.
        drop_last: Whether to drop an epoch's last batch if it is smaller.
        workers: The number of processes that load batches ahead. They are
            spawned, since JAX's threads do not survive a fork, so the dataset must pickle.
        collate: Maps a list of examples to a batch. By default their leaves are stacked.
        rank: This process takes the examples `rank::ranks` of every batch. See `data_rank`.
        ranks: The number of processes that split each batch.

    Examples:
        >>> from jax_impl.training import SeededLoader
        >>> loader = SeededLoader(range(5), batch_size=2, shuffle=False)
        >>> next(iter(loader)).tolist()
        [0, 1]
        >>> resumed = SeededLoader(range(5), batch_size=2, shuffle=False)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.tolist() for batch in resumed]
        [[2, 3], [4]]
    """

    def _fetch(self, index_batches: Iterable[BatchIndices]) -> Iterator[Any]:
        load = partial(make_batch, self.dataset, self.collate or partial(stack_examples, np.stack))
        if not self.workers:
            yield from map(load, index_batches)
            return
        pending: collections.deque[Future[Any]] = collections.deque()
        with ProcessPoolExecutor(
            self.workers, multiprocessing.get_context("spawn"), _init_worker, (load,)
        ) as pool:
            for indices in index_batches:
                pending.append(pool.submit(_load_in_worker, indices))
                if len(pending) > _PREFETCH * self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    @staticmethod
    def _raw_array(leaf: Any) -> RawArray | None:
        return RawArray.of(np.asarray(leaf)) if isinstance(leaf, jax.Array) else None


def fingerprint(*batches: Any) -> str:
    """Hash the structure, dtypes, shapes and values of batches.

    Equal batches have the same fingerprint in PyTorch, JAX and NumPy. Lists and tuples count as
    the same, and the order of a dictionary's keys does not matter.

    Args:
        *batches: Arrays, numbers, text and None, in lists, tuples and dictionaries.

    Returns:
        The SHA-256 digest in hexadecimal.

    Examples:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from jax_impl.training import fingerprint
        >>> fingerprint({"x": jnp.ones(2, dtype=jnp.float32)}) == fingerprint({"x": np.ones(2, "f4")})
        True
        >>> fingerprint([1, 2]) == fingerprint([1], [2])
        False
    """
    return digest(batches, SeededLoader._raw_array)


def _init_worker(load: Callable[[BatchIndices], Any]) -> None:
    _worker_state["load"] = load


def _load_in_worker(indices: BatchIndices) -> Any:
    return _worker_state["load"](indices)
