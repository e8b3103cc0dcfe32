"""Makes Flax's layers with one `Rngs`, one dtype, and PyTorch's initial weight distributions."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array

from twinspec.models import NORM_EPSILON, POSITION_STD

_UNIFORM = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Layers(NamedTuple):
    rngs: nnx.Rngs
    param_dtype: Any

    def linear(self, inputs: int, outputs: int, *, bias: bool = False) -> nnx.Linear:
        return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=_UNIFORM, **self._asdict())

    def norm(self, width: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=NORM_EPSILON, **self._asdict())

    def embedding(self, rows: int, width: int) -> nnx.Embed:
        return nnx.Embed(rows, width, embedding_init=nnx.initializers.normal(1.0), **self._asdict())

    def positions(self, rows: int, width: int) -> nnx.Param[Array]:
        return nnx.Param(
            POSITION_STD * jax.random.normal(self.rngs.params(), (rows, width), self.param_dtype)
        )
