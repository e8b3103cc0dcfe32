"""A loader whose batches depend on its seed alone, and their fingerprint."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from twinspec.training import BatchOrder, RawArray, Ticket, digest, make_batch, stack_examples


class SeededLoader(BatchOrder):
    """A `DataLoader` that can be resumed, and gives the JAX side's batches.

    Example:
        >>> loader = SeededLoader(range(5), 2, seed=1)
        >>> before = loader.fingerprint()
        >>> fingerprint(*loader) == before
        True
    """

    def _fetch(self, tickets: Iterable[Ticket]) -> Iterator[Any]:
        batches = _Batches(self.dataset, self.collate or partial(stack_examples, _stack))
        # With a generator of its own, the loader draws nothing from the global one.
        yield from DataLoader(
            batches,
            batch_size=None,
            sampler=tickets,
            num_workers=self.workers,
            collate_fn=_unchanged,
            generator=torch.Generator(),
        )

    @staticmethod
    def _raw(leaf: Any) -> RawArray | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        flat = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return RawArray(
            str(leaf.dtype).removeprefix("torch."),
            tuple(leaf.shape),
            flat.view(torch.uint8).numpy(),
        )


def fingerprint(*batches: Any) -> str:
    """SHA-256 of the batches' nesting, dtypes, shapes and values."""
    return digest(batches, SeededLoader._raw)


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, ticket: Ticket) -> Any:
        return make_batch(self._dataset, self._collate, ticket)


def _stack(leaves: list[Any]) -> Any:
    """NumPy chooses the dtype of all but tensors, as it does on the JAX side."""
    if all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return torch.stack(leaves)
    array = np.stack(leaves)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else array


def _unchanged(batch: Any) -> Any:
    return batch
