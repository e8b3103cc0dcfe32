"""The norms, cosines and magnitudes of the gradients, which the weightings and combiners use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.devices import float64_device, on_accelerator, to_float64

Matrix = list[list[float]]

Rows = Float[Tensor, "rows columns"] | Sequence[Float[Tensor, " columns"]]

# The number of columns upcast to float64 at a time. On a CPU they should fit in the cache.
_BLOCK, _ACCELERATOR_BLOCK = 1 << 15, 1 << 23
_BLAS_ELEMENTS = 2**31 - 1  # BLAS indexes with 32-bit integers.


class Geometry(NamedTuple):
    """The Gram matrix where the gradients are compared, and whether each whole gradient is finite."""

    gram: Matrix
    finite: list[bool]


def gram_matrix(rows: Rows) -> Float[Tensor, "rows rows"]:
    """Accumulates in float64, which holds the square of any float32."""
    first = rows if isinstance(rows, Tensor) else rows[0]
    size, columns = _ACCELERATOR_BLOCK if on_accelerator(first) else _BLOCK, first.shape[-1]
    if isinstance(rows, Tensor) and columns <= size:
        block = to_float64(rows)
        return block @ block.T
    device = float64_device(first.device)
    gram = torch.zeros(len(rows), len(rows), dtype=torch.float64, device=device)
    buffer = gram.new_empty(len(rows), min(size, columns))
    for start in range(0, columns, size):
        block = buffer[:, : columns - start]
        if isinstance(rows, Tensor):
            block.copy_(rows[:, start : start + size].to(device))
        else:
            parts = [row[start : start + size] for row in rows]
            torch._foreach_copy_(
                block.unbind(), parts if device == first.device else [x.to(device) for x in parts]
            )
        gram.addmm_(block, block.T)
    return gram


def weighted_sum_(out: Float[Tensor, " columns"], rows: Rows, factors: Sequence[float]) -> Tensor:
    """Fills `out` with the rows' weighted sum. With `out=`, autocast leaves the products alone."""
    if isinstance(rows, Tensor) and len(rows) * rows.stride(0) <= _BLAS_ELEMENTS:
        return torch.mv(rows.T, rows.new_tensor(factors), out=out)
    torch.mul(rows[0], factors[0], out=out)
    for row, factor in zip(rows[1:], factors[1:], strict=True):
        out.add_(row, alpha=factor)
    return out


def abs_max_and_sum(block: Float[Tensor, "rows columns"]) -> Float[Tensor, "2 rows"]:
    """The maximum and the sum of each row's absolute values."""
    if not block.shape[1]:
        return to_float64(block.new_zeros(2, len(block)))
    block = block.abs()
    return to_float64(torch.stack([block.amax(1), block.sum(1)]))


def finite_rows(gram: Matrix) -> list[bool]:
    return [math.isfinite(row[index]) for index, row in enumerate(gram)]


def norms(gram: Matrix) -> list[float]:
    return [math.sqrt(row[index]) for index, row in enumerate(gram)]


def cosines(gram: Matrix) -> Matrix:
    """A cosine is 0 where either gradient is zero."""
    divisors = [norm or 1 for norm in norms(gram)]
    return [
        [dot / a / b for dot, b in zip(row, divisors, strict=True)]
        for row, a in zip(gram, divisors, strict=True)
    ]
