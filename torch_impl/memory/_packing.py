"""Packs each row's unmasked tokens into the chunks that they belong to, and unpacks them."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


def unmasked_first(mask: Bool[Tensor, "B T"]) -> Int[Tensor, "B T"]:
    """Each row's positions: the unmasked ones in their order, then the others."""
    return torch.argsort((~mask).byte(), dim=1, stable=True)


def pick(
    x: Shaped[Tensor, "B T *rest"], index: Int[Tensor, "B N"], keep: Bool[Tensor, "B N"]
) -> Shaped[Tensor, "B N *rest"]:
    """Gathers `x[row, index]`. Where `keep` is false it gives 0, whatever `x` and `index` hold."""
    starts = x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    picked = x.flatten(0, 1).index_select(0, (starts + index * keep).flatten())
    picked = picked.unflatten(0, index.shape)
    return torch.where(keep.reshape(keep.shape + (1,) * (x.ndim - 2)), picked, 0)


def restarts_of(segment_ids: Int[Tensor, "B T"], mask: Bool[Tensor, "B T"]) -> Bool[Tensor, "B T"]:
    """Where a document begins: the unmasked tokens whose id differs from the previous one's."""
    segment_ids, counts = torch.as_tensor(segment_ids, device=mask.device), mask.cumsum(1)
    before = unmasked_first(mask).gather(1, (counts - 2).clamp(min=0))
    return mask & (segment_ids != segment_ids.gather(1, before))


class Layout(NamedTuple):
    """Where each token goes. Chunk 0 completes a row's open chunk, and a document starts a new one.

    Attributes:
        chunk: Each token's chunk. A masked token has that of the token before it.
        offset: Its index within that chunk, which is filled from the left.
        position: The next `MemoryState.position`.
    """

    chunk: Int[Tensor, "B T"]
    offset: Int[Tensor, "B T"]
    position: Int[Tensor, "B"]


def lay_out(
    mask: Bool[Tensor, "B T"],
    restarts: Bool[Tensor, "B T"] | None,
    position: Int[Tensor, "B"],
    chunk_size: int,
) -> Layout:
    rank = mask.cumsum(1) - 1
    origin = -position[:, None]  # the rank that chunks are counted from
    if restarts is not None:
        origin = torch.where(restarts, rank, origin).cummax(1).values
    starts_chunk = mask & ((rank - origin) % chunk_size == 0) & (rank > 0)
    if restarts is not None:
        starts_chunk = starts_chunk & ~_shares_a_chunk(restarts, rank // chunk_size)
    offset = rank - (rank * starts_chunk).cummax(1).values
    return Layout(starts_chunk.cumsum(1), offset, (rank + 1 - origin)[:, -1] % chunk_size)


def _shares_a_chunk(
    restarts: Bool[Tensor, "B T"], window: Int[Tensor, "B T"]
) -> Bool[Tensor, "B T"]:
    """The restarts that are neither the first nor the last in their window of `chunk_size` tokens.

    These start no chunk of their own, which bounds the cost of very short documents.
    """
    window, number = window.clamp(min=0), restarts.cumsum(1)
    counts = torch.zeros_like(window).scatter_add(1, window, restarts.long())
    last = counts.cumsum(1).gather(1, window)
    return restarts & (number < last) & (number > last - counts.gather(1, window) + 1)


class Packing:
    """Moves arrays into a layout's chunks, and back.

    Attributes:
        filled: `[chunks, B, width]`, false for padding.
    """

    def __init__(
        self, mask: Bool[Tensor, "B T"], layout: Layout, chunks: int, width: int, is_dense: bool
    ) -> None:
        self._mask, self._shape = mask, (chunks, width)
        self._targets = layout.chunk * width + layout.offset
        self._sources = None if is_dense else sources_of(self._targets, mask, chunks * width)
        self.filled = self.pack(mask).bool()

    def pack(self, x: Shaped[Tensor, "B T *rest"]) -> Shaped[Tensor, "chunks B width *rest"]:
        """It always copies, so that the backward pass does not see what the caller later writes into `x`."""
        if self._sources is None:
            chunks = torch.unflatten(x, 1, self._shape).transpose(0, 1)
            return chunks.clone(memory_format=torch.contiguous_format)
        packed = pick(x, self._sources, self._sources >= 0)
        return torch.unflatten(packed, 1, self._shape).transpose(0, 1)

    def unpack(self, x: Shaped[Tensor, "B chunks*width *rest"]) -> Shaped[Tensor, "B T *rest"]:
        return x if self._sources is None else pick(x, self._targets, self._mask)


def sources_of(
    targets: Int[Tensor, "B T"], mask: Bool[Tensor, "B T"], length: int
) -> Int[Tensor, "B length"]:
    """Inverts `targets`: for each index, the unmasked token that goes there, or -1."""
    tokens = torch.arange(mask.shape[1], device=mask.device).expand_as(targets)
    sources = targets.new_full((len(mask), length + 1), -1)
    return sources.scatter(1, torch.where(mask, targets, length), tokens)[:, :length]
