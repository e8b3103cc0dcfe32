"""A loader whose batches depend on its seed alone, and their fingerprint."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from twinspec.training import BatchIndices, BatchOrder, RawArray, digest, make_batch, stack_examples


class SeededLoader(BatchOrder):
    """A resumable data loader whose batches depend on its seed alone.

    The PyTorch and JAX loaders give the same values, with any number of workers. This one gives
    tensors. Each example is loaded under its own seed for Python's, NumPy's and torch's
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
        workers: The number of processes that load batches ahead.
        collate: Maps a list of examples to a batch. By default their leaves are stacked.
        rank: This process takes the examples `rank::ranks` of every batch. See `data_rank`.
        ranks: The number of processes that split each batch.

    Examples:
        >>> from torch_impl.training import SeededLoader
        >>> loader = SeededLoader(range(5), batch_size=2, shuffle=False)
        >>> next(iter(loader)).tolist()
        [0, 1]
        >>> resumed = SeededLoader(range(5), batch_size=2, shuffle=False)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch.tolist() for batch in resumed]
        [[2, 3], [4]]
    """

    def _fetch(self, index_batches: Iterable[BatchIndices]) -> Iterator[Any]:
        batches = _BatchDataset(self.dataset, self.collate or partial(stack_examples, _stack))
        # With a generator of its own, the loader draws nothing from the global one.
        yield from DataLoader(
            batches,
            batch_size=None,
            sampler=index_batches,
            num_workers=self.workers,
            collate_fn=_identity,
            generator=torch.Generator(),
        )

    @staticmethod
    def _raw_array(leaf: Any) -> RawArray | None:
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
    """Hash the structure, dtypes, shapes and values of batches.

    Equal batches have the same fingerprint in PyTorch, JAX and NumPy. Lists and tuples count as
    the same, and the order of a dictionary's keys does not matter.

    Args:
        *batches: Arrays, numbers, text and None, in lists, tuples and dictionaries.

    Returns:
        The SHA-256 digest in hexadecimal.

    Examples:
        >>> import torch
        >>> import numpy as np
        >>> from torch_impl.training import fingerprint
        >>> fingerprint({"x": torch.ones(2, dtype=torch.float32)}) == fingerprint({"x": np.ones(2, "f4")})
        True
        >>> fingerprint([1, 2]) == fingerprint([1], [2])
        False
    """
    return digest(batches, SeededLoader._raw_array)


class _BatchDataset(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, indices: BatchIndices) -> Any:
        return make_batch(self._dataset, self._collate, indices)


def _stack(leaves: list[Any]) -> Any:
    """NumPy chooses the dtype of all but tensors, as it does on the JAX side."""
    if all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return torch.stack(leaves)
    array = np.stack(leaves)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else array


def _identity(batch: Any) -> Any:
    return batch
