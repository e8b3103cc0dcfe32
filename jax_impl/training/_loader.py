"""A loader whose batches depend on its seed alone, and their fingerprint."""

import collections
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from twinspec.training import BatchOrder, RawArray, Ticket, digest, make_batch, stack_examples

_AHEAD = 2  # batches for each worker
_in_worker: dict[str, Callable[[Ticket], Any]] = {}


class SeededLoader(BatchOrder):
    """Gives the torch side's batches, as NumPy arrays, and can be resumed.

    Workers are spawned, since JAX's threads do not survive a fork. They need a dataset that pickles.

    Example:
        >>> loader = SeededLoader(range(5), 2, seed=1)
        >>> before = loader.fingerprint()
        >>> fingerprint(*loader) == before
        True
    """

    def _fetch(self, tickets: Iterable[Ticket]) -> Iterator[Any]:
        make = partial(make_batch, self.dataset, self.collate or partial(stack_examples, np.stack))
        if not self.workers:
            yield from map(make, tickets)
            return
        waiting: collections.deque[Future[Any]] = collections.deque()
        with ProcessPoolExecutor(
            self.workers, multiprocessing.get_context("spawn"), _start_worker, (make,)
        ) as pool:
            for ticket in tickets:
                waiting.append(pool.submit(_work, ticket))
                if len(waiting) > _AHEAD * self.workers:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

    @staticmethod
    def _raw(leaf: Any) -> RawArray | None:
        return RawArray.of(np.asarray(leaf)) if isinstance(leaf, jax.Array) else None


def fingerprint(*batches: Any) -> str:
    """SHA-256 of the batches' nesting, dtypes, shapes and values."""
    return digest(batches, SeededLoader._raw)


def _start_worker(make: Callable[[Ticket], Any]) -> None:
    _in_worker["make"] = make


def _work(ticket: Ticket) -> Any:
    return _in_worker["make"](ticket)
