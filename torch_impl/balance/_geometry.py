"""What the weightings and combiners need to know of the gradients: a few numbers for each."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Matrix = list[list[float]]

# Columns widened to float64 at a time. On a CPU they should stay in the cache.
_BLOCK, _ACCELERATOR_BLOCK = 1 << 15, 1 << 18


class Geometry(NamedTuple):
    """The Gram matrix where the gradients are compared, and whether each whole gradient is finite."""

    gram: Matrix
    finite: list[bool]


def gram_of(rows: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows rows"]:
    """In float64, which holds the square of any float32."""
    size = _BLOCK if rows.is_cpu else _ACCELERATOR_BLOCK
    if rows.shape[1] <= size:
        wide = rows.double()
        return wide @ wide.T
    return torch.stack([gram_of(block) for block in rows.split(size, 1)]).sum(0)


def peaks_and_sums(block: Float[Tensor, "rows columns"]) -> Float[Tensor, "2 rows"]:
    """Of each row's magnitudes."""
    if not block.shape[1]:
        return block.new_zeros(2, len(block), dtype=torch.float64)
    block = block.abs()
    return torch.stack([block.amax(1), block.sum(1)]).double()


def finite_rows(gram: Matrix) -> list[bool]:
    return [math.isfinite(row[index]) for index, row in enumerate(gram)]


def norms(gram: Matrix) -> list[float]:
    return [math.sqrt(row[index]) for index, row in enumerate(gram)]


def cosines(gram: Matrix) -> Matrix:
    """0 where either gradient is 0."""
    divisors = [norm or 1 for norm in norms(gram)]
    return [
        [dot / a / b for dot, b in zip(row, divisors, strict=True)]
        for row, a in zip(gram, divisors, strict=True)
    ]
