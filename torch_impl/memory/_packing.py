"""Moves each row's unmasked tokens into the chunks that they belong to, and back."""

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
    """`x[row, index]`, and 0 where `keep` is false, whatever stood there."""
    starts = x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    found = (
        x.flatten(0, 1).index_select(0, (starts + index * keep).flatten()).unflatten(0, index.shape)
    )
    return torch.where(keep.reshape(keep.shape + (1,) * (x.ndim - 2)), found, 0)


def restarts_of(segment_ids: Int[Tensor, "B T"], mask: Bool[Tensor, "B T"]) -> Bool[Tensor, "B T"]:
    """The unmasked tokens whose id is not that of the unmasked token before them."""
    segment_ids, taken = torch.as_tensor(segment_ids, device=mask.device), mask.cumsum(1)
    before = unmasked_first(mask).gather(1, (taken - 2).clamp(min=0))
    return mask & (segment_ids != segment_ids.gather(1, before))


class Layout(NamedTuple):
    """Chunk 0 holds the tokens that fill up a row's open chunk. Each document starts a new one.

    Attributes:
        chunk: Each token's; a masked one has that of the token before.
        place: Its place in that chunk, which is filled from the left.
        position: How many tokens of its last chunk each row then has taken.
    """

    chunk: Int[Tensor, "B T"]
    place: Int[Tensor, "B T"]
    position: Int[Tensor, "B"]


def lay_out(
    mask: Bool[Tensor, "B T"],
    restarts: Bool[Tensor, "B T"] | None,
    position: Int[Tensor, "B"],
    chunk_size: int,
) -> Layout:
    rank = mask.cumsum(1) - 1
    began = -position[:, None]
    if restarts is not None:
        began = torch.where(restarts, rank, began).cummax(1).values
    opens = mask & ((rank - began) % chunk_size == 0) & (rank > 0)
    if restarts is not None:
        opens = opens & ~_shares_a_chunk(restarts, rank // chunk_size)
    place = rank - (rank * opens).cummax(1).values
    return Layout(opens.cumsum(1), place, (rank + 1 - began)[:, -1] % chunk_size)


def _shares_a_chunk(
    restarts: Bool[Tensor, "B T"], window: Int[Tensor, "B T"]
) -> Bool[Tensor, "B T"]:
    """The restarts that are neither first nor last in their window, so that tiny documents stay cheap."""
    window, number = window.clamp(min=0), restarts.cumsum(1)
    counts = torch.zeros_like(window).scatter_add(1, window, restarts.long())
    last = counts.cumsum(1).gather(1, window)
    return restarts & (number < last) & (number > last - counts.gather(1, window) + 1)


class Packing:
    """Moves arrays into a layout's chunks.

    Attributes:
        filled: `[chunks, B, width]`: which places hold a token.
    """

    def __init__(
        self, mask: Bool[Tensor, "B T"], layout: Layout, chunks: int, width: int, in_place: bool
    ) -> None:
        self._mask, self._shape = mask, (chunks, width)
        self._places = layout.chunk * width + layout.place
        self._sources = None if in_place else sources_of(self._places, mask, chunks * width)
        self.filled = self.pack(mask).bool()

    def pack(self, x: Shaped[Tensor, "B T *rest"]) -> Shaped[Tensor, "chunks B width *rest"]:
        """A copy, so that the backward pass does not see what the caller later writes into `x`."""
        if self._sources is None:
            chunks = torch.unflatten(x, 1, self._shape).transpose(0, 1)
            return chunks.clone(memory_format=torch.contiguous_format)
        packed = pick(x, self._sources, self._sources >= 0)
        return torch.unflatten(packed, 1, self._shape).transpose(0, 1)

    def unpack(self, x: Shaped[Tensor, "B chunks*width *rest"]) -> Shaped[Tensor, "B T *rest"]:
        return x if self._sources is None else pick(x, self._places, self._mask)


def sources_of(
    places: Int[Tensor, "B T"], mask: Bool[Tensor, "B T"], length: int
) -> Int[Tensor, "B length"]:
    """For each place, the unmasked token that goes there, or -1."""
    tokens = torch.arange(mask.shape[1], device=mask.device).expand_as(places)
    sources = places.new_full((len(mask), length + 1), -1)
    return sources.scatter(1, torch.where(mask, places, length), tokens)[:, :length]
