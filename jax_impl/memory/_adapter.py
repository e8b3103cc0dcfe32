"""Low-rank fast weights that each example writes for itself."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from jax_impl.memory._network import widen
from jax_impl.memory._parameters import normal
from twinspec.checks import check_array
from twinspec.memory import (
    ADAPTER_RANK,
    LowRank,
    check_adapter,
    check_fast_weights,
    check_source_losses,
)

FastWeights = dict[str, LowRank[Array]]


class EpisodicAdapter(nnx.Module):
    """Adds `x @ down @ up` to some feed-forward layers, with a `down` and `up` for each example.

    They are the learned initial weights less `rate * g * min(1, max_norm / norm(g))`, where `g` is the
    gradient of the example's own loss over all layers. Outer gradients reach the initial weights and the
    rate, but do not pass through `g`. The arguments are those of `torch_impl.memory.EpisodicAdapter`.

    Example:
        >>> adapter = EpisodicAdapter({"mlp": (6, 6)}, rank=2, rate=0.1, rngs=nnx.Rngs(0))
        >>> loss_fn = lambda fast: ((adapter(jnp.ones((2, 5, 6)), fast["mlp"]) - 1) ** 2).mean((1, 2))
        >>> (loss_fn(adapter.write(loss_fn, 2)) < loss_fn(adapter.init_weights(2))).tolist()
        [True, True]
    """

    def __init__(
        self,
        layers: Mapping[str, tuple[int, int]],
        rank: int = ADAPTER_RANK,
        *,
        rate: float = 1.0,
        max_norm: float = 1.0,
        rngs: nnx.Rngs,
        param_dtype: Any = jnp.float32,
    ) -> None:
        check_adapter(layers, rank, rate, max_norm)
        self.names, self.max_norm = tuple(layers), max_norm
        self.down = nnx.List(
            [normal(rngs, (width, rank), width**-0.5, param_dtype) for width, _ in layers.values()]
        )
        self.up = nnx.List(
            [nnx.Param(jnp.zeros((rank, width), param_dtype)) for _, width in layers.values()]
        )
        self.log_rate = nnx.Param(jnp.full(1, math.log(rate), param_dtype))

    def __call__(
        self, x: Float[Array, "B T d_in"], fast: LowRank[Array]
    ) -> Float[Array, "B T d_out"]:
        """What to add to the layer's output."""
        shape = len(fast.down), "T", fast.down.shape[1]
        check_array("x", x, "floating", shape, " to match the fast weights")
        return (widen(x) @ fast.down @ fast.up).astype(jnp.result_type(x))

    def init_weights(self, batch_size: int) -> FastWeights:
        """The fast weights before any write."""
        return {
            name: LowRank(*(jax.lax.broadcast(widen(x[...]), [batch_size]) for x in pair))
            for name, *pair in zip(self.names, self.down, self.up, strict=True)
        }

    def write(
        self,
        loss_fn: Callable[[FastWeights], Float[Array, "B"]],
        batch_size: int,
        fast: FastWeights | None = None,
    ) -> FastWeights:
        """`loss_fn` runs the model with the given fast weights.

        Args:
            fast: An earlier write's, to step on from.
        """

        def total_loss(fast: FastWeights) -> Array:
            losses = loss_fn(fast)
            check_source_losses(losses, batch_size)
            return losses.sum()

        initial = self.init_weights(batch_size)
        start = initial if fast is None else fast
        check_fast_weights(start, initial)
        grads = jax.lax.stop_gradient(jax.grad(total_loss)(jax.lax.stop_gradient(start)))
        clipping = jnp.minimum(1, self.max_norm / jax.vmap(optax.tree.norm)(grads))
        step_sizes = (jnp.exp(widen(self.log_rate[...])) * clipping)[:, None, None]
        written: FastWeights = jax.tree.map(lambda x, grad: x - step_sizes * grad, start, grads)
        return written
