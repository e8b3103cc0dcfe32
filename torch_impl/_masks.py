"""Converts a mask of any dtype to booleans, and validates it."""

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from twinspec.checks import bad_mask, check_mask


def has_values(x: Tensor) -> bool:
    """Returns whether the host can read `x`: not while compiling, and not on the meta device."""
    return not (torch.compiler.is_compiling() or x.is_meta)


def as_mask(name: str, mask: Shaped[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    """Raises unless `mask` holds only 0 and 1. A boolean mask needs no host synchronisation."""
    if mask.dtype == torch.bool:
        return mask
    if torch.compiler.is_compiling():
        torch._assert_async(((mask == 0) | (mask == 1)).all(), str(bad_mask(name, "other values")))
    elif not mask.is_meta:
        check_mask(name, mask)
    return mask != 0
