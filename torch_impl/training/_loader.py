"""A loader whose batches depend on its seed alone, and their fingerprint."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from twinspec.training import BatchOrder, RawArray, Ticket, digest, seeded_examples


class SeededLoader(BatchOrder):
    """A `DataLoader` that can be resumed, and gives the JAX side's batches.

    Example:
        >>> loader = SeededLoader(range(5), 2, seed=1)
        >>> before = loader.fingerprint()
        >>> fingerprint(*loader) == before
        True
    """

    def _fetch(self, tickets: Iterable[Ticket]) -> Iterator[Any]:
        batches = _Batches(self.dataset, self.collate or default_collate)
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
        seed_torch = torch.default_generator.manual_seed
        with (
            torch.random.fork_rng(devices=[]),
            seeded_examples(self._dataset, ticket, seed_torch) as examples,
        ):
            return self._collate(examples)


def _unchanged(batch: Any) -> Any:
    return batch
