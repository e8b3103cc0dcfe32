"""The dtype that sums are taken in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def wide_dtype(*arrays: Any) -> np.dtype[Any]:
    """Float32, or the arrays' common dtype if that is wider. Also under JAX's strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *arrays)
