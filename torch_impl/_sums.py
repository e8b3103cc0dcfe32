"""Sums that keep their digits over any number of elements."""

import torch
from jaxtyping import Float
from torch import Tensor

_RUN = 1 << 10
_SHORT = 1 << 13


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32 or wider. Unlike `torch.promote_types`, it dispatches no operator."""
    return dtype if dtype.itemsize >= 4 else torch.float32


def sum_of_squares(flat: Float[Tensor, " elements"]) -> Float[Tensor, ""]:
    """In the dtype of the contiguous `flat`.

    `dot` and `norm` add in order, and are 0.4% low on 1e8 elements. So they get only short runs.
    """
    size = flat.numel()
    if size <= _SHORT:
        return torch.dot(flat, flat)
    if rest := size % _RUN:
        return sum_of_squares(flat[:-rest]) + sum_of_squares(flat[-rest:])
    return sum_of_squares(torch.linalg.vector_norm(flat.view(-1, _RUN), dim=1))
