"""Reads a mask of any dtype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from twinspec.checks import check_mask


def as_mask(name: str, mask: Any) -> Any:
    """Booleans, in the same kind of array. Raises unless it is traced or holds only 0 and 1."""
    if mask.dtype == bool:
        return mask
    if not isinstance(mask, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            check_mask(name, mask)
    return mask != 0


def nan_if_bad(x: Float[Array, "*shape"], *masks: Any) -> Float[Array, "*shape"]:
    """For the traced masks, on which `as_mask` cannot raise."""
    for mask in masks:
        if isinstance(mask, jax.core.Tracer) and mask.dtype != np.dtype(bool):
            x = jnp.where(((mask == 0) | (mask == 1)).all(), x, jnp.nan)
    return x
