"""Extracts the numbers by which a tensor can be recognised on the other side, in any layout."""

from typing import Any

import numpy as np
from jaxtyping import Float

from parity._core.arrays import is_inexact, widened

RealValues = Float[np.ndarray, " n"]


def real_values(value: Any) -> RealValues:
    """The real numbers in a floating array. Anything else gives an empty array."""
    if not (isinstance(value, np.ndarray) and is_inexact(value)):
        return np.empty(0)
    return widened(value).ravel("K").view(np.float64)


def non_integers(values: RealValues) -> RealValues:
    """Drop integers, masks and infinities, which would match by chance."""
    return np.compress(np.isfinite(values) & (values != np.round(values)), values)
