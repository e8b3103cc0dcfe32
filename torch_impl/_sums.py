"""Sums that stay accurate over any number of elements."""

import torch
from jaxtyping import Float
from torch import Tensor

_BLOCK = 1 << 10
_MAX_DIRECT_SIZE = 1 << 13


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns `dtype`, or float32 if it is lower. Unlike `torch.promote_types`, it is no operator."""
    return dtype if dtype.itemsize >= 4 else torch.float32


def sum_of_squares(flat: Float[Tensor, " elements"]) -> Float[Tensor, ""]:
    """Sums the squares of the contiguous `flat`, in its own dtype.

    `dot` and `norm` accumulate sequentially, and are 0.4% low on 1e8 elements, so they get short blocks.
    """
    size = flat.numel()
    if size <= _MAX_DIRECT_SIZE:
        return torch.dot(flat, flat)
    if remainder := size % _BLOCK:
        return sum_of_squares(flat[:-remainder]) + sum_of_squares(flat[-remainder:])
    return sum_of_squares(torch.linalg.vector_norm(flat.view(-1, _BLOCK), dim=1))
