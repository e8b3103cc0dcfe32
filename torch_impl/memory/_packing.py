"""Moves each row's unmasked tokens into the chunks that they belong to, and back."""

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


class Packing:
    """Chunk 0 holds the tokens that fill up a row's open chunk. Every chunk is filled from the left.

    Attributes:
        filled: `[chunks, B, width]`: which places hold a token.
    """

    def __init__(
        self, mask: Bool[Tensor, "B T"], position: Int[Tensor, "B"], chunk_size: int, chunks: int
    ) -> None:
        self._mask, width = mask, min(chunk_size, mask.shape[1])
        edges = chunk_size * torch.arange(chunks + 1, device=mask.device) - position[:, None]
        edges = torch.minimum(edges.clamp(min=0), mask.sum(1, keepdim=True))
        ranks = edges[:, :-1, None] + torch.arange(width, device=mask.device)
        self._filled = ranks < edges[:, 1:, None]
        self._sources = unmasked_first(mask).gather(1, (ranks * self._filled).flatten(1))
        rank = (mask.cumsum(1) - 1).clamp(min=0)
        chunk = (rank + position[:, None]) // chunk_size
        self._places = chunk * width + rank - edges.gather(1, chunk)
        self.filled = self._filled.transpose(0, 1)

    def pack(self, x: Shaped[Tensor, "B T *rest"]) -> Shaped[Tensor, "chunks B width *rest"]:
        packed = pick(x, self._sources, self._filled.flatten(1))
        return torch.unflatten(packed, 1, self._filled.shape[1:]).transpose(0, 1)

    def unpack(self, chunks: list[Shaped[Tensor, "B width *rest"]]) -> Shaped[Tensor, "B T *rest"]:
        return pick(torch.cat(chunks, 1), self._places, self._mask)
