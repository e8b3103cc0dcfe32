"""Converts a mask of any dtype to booleans, and validates it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from twinspec.checks import check_mask


def as_mask(name: str, mask: Any) -> Any:
    """Returns booleans in the same kind of array. Raises unless it is traced or holds only 0 and 1."""
    if mask.dtype == bool:
        return mask
    if not isinstance(mask, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            check_mask(name, mask)
    return mask != 0


def nan_if_bad(x: Float[Array, "*shape"], *masks: Any) -> Float[Array, "*shape"]:
    """Returns NaN for `x` if a traced mask is invalid, since `as_mask` cannot raise for one."""
    for mask in masks:
        if isinstance(mask, jax.core.Tracer) and mask.dtype != np.dtype(bool):
            x = jnp.where(((mask == 0) | (mask == 1)).all(), x, jnp.nan)
    return x
