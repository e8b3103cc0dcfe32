"""What the weightings and combiners need to know of the gradients: a few numbers for each."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._parameters import Columns
from torch_impl.balance._ranks import Ranks

Matrix = list[list[float]]

_BLOCK = 1 << 18  # columns widened to float64 at a time


class Geometry(NamedTuple):
    """The Gram matrix over the shared parameters, and each whole gradient's norm."""

    gram: Matrix
    lengths: list[float]

    @property
    def finite(self) -> list[bool]:
        return list(map(math.isfinite, self.lengths))


def measure(rows: Float[Tensor, "rows columns"], columns: Columns, ranks: Ranks) -> Geometry:
    """In float64, which holds the square of any float32."""
    if columns.sharded:
        blocks = zip(
            rows.split_with_sizes(columns.sizes, 1), columns.copies(ranks.size), strict=True
        )
        parts = torch.stack([_gram(block) / copies for block, copies in blocks])
        both = torch.stack([parts[: columns.shared].sum(0), parts.sum(0)])
        gram, whole = ranks.sum(both.tolist())
    elif columns.shared < len(columns.sizes):
        edge = sum(columns.sizes[: columns.shared])
        inside = _gram(rows[:, :edge])
        gram, whole = torch.stack([inside, inside + _gram(rows[:, edge:])]).tolist()
    else:
        gram = whole = _gram(rows).tolist()
    return Geometry(gram, norms(whole))


def magnitudes(
    rows: Float[Tensor, "rows columns"], columns: Columns, ranks: Ranks
) -> tuple[list[float], list[float]]:
    """`max|g|`, and the mean of each tensor's `mean|g|`, over the shared matrices.

    Where there is no matrix, all shared tensors count.
    """
    shared = [index for index in range(columns.shared) if columns.params[index].numel()]
    chosen = [index for index in shared if columns.params[index].ndim > 1] or shared
    copies = columns.copies(ranks.size) if columns.sharded else [1.0] * len(columns.sizes)
    blocks = rows.split_with_sizes(columns.sizes, 1)
    peaks, means = rows.new_zeros(2, len(rows), dtype=torch.float64).unbind()
    for index in (index for index in chosen if columns.sizes[index]):
        block = blocks[index].abs()
        peaks = torch.maximum(peaks, block.amax(1))
        means = means + block.sum(1) / (columns.params[index].numel() * copies[index] * len(chosen))
    peak, mean = torch.stack([peaks, means]).tolist()
    return (ranks.max(peak), ranks.sum(mean)) if columns.sharded else (peak, mean)


def norms(gram: Matrix) -> list[float]:
    return [math.sqrt(row[index]) for index, row in enumerate(gram)]


def cosines(gram: Matrix) -> Matrix:
    """0 where either gradient is 0."""
    divisors = [norm or 1 for norm in norms(gram)]
    return [
        [dot / a / b for dot, b in zip(row, divisors, strict=True)]
        for row, a in zip(gram, divisors, strict=True)
    ]


def _gram(rows: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows rows"]:
    if rows.shape[1] <= _BLOCK:
        wide = rows.double()
        return wide @ wide.T
    return torch.stack([_gram(block) for block in rows.split(_BLOCK, 1)]).sum(0)
