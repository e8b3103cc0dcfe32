"""Reads a mask of any dtype."""

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from twinspec.checks import bad_mask, check_mask


def as_mask(name: str, mask: Shaped[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    """Raise unless it holds only 0 and 1. A boolean one is not looked at, so the host does not wait."""
    if mask.dtype == torch.bool:
        return mask
    if torch.compiler.is_compiling():
        torch._assert_async(((mask == 0) | (mask == 1)).all(), str(bad_mask(name, "other values")))
    elif not mask.is_meta:
        check_mask(name, mask)
    return mask != 0
