"""Initializes the parameters that belong to no NNX layer."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float, dtype: Any) -> nnx.Param[Array]:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, dtype))
