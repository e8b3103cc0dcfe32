"""Sums that keep their digits over any number of elements."""

import torch
from jaxtyping import Float
from torch import Tensor

_RUN = 1 << 10
_SHORT = 1 << 13


def sum_of_squares(flat: Float[Tensor, " elements"]) -> Float[Tensor, ""]:
    """In the dtype of the contiguous `flat`.

    `dot` and `norm` add in order, and are 0.4% low on 1e8 elements. `sum` adds in a tree, so it gets
    the results of short runs.
    """
    if len(flat) <= _SHORT:
        return torch.dot(flat, flat)
    runs, rest = flat.split_with_sizes([len(flat) - len(flat) % _RUN, len(flat) % _RUN])
    total: Tensor = torch.linalg.vector_norm(runs.view(-1, _RUN), dim=1).square_().sum()
    return total + torch.dot(rest, rest) if len(rest) else total
