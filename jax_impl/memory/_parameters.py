"""Making a module's own parameters."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array


def normal(
    rngs: nnx.Rngs, shape: tuple[int, ...], deviation: float, dtype: Any
) -> nnx.Param[Array]:
    return nnx.Param(deviation * jax.random.normal(rngs.params(), shape, dtype))
