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
    """Low-rank fast weights that each example writes for itself, by a gradient step on its own loss.

    For each adapted layer, the adapter gives `x @ down @ up`, which you add to that layer's output. With
    `g` the gradient of an example's loss with respect to `down` and `up` of all layers, a write is

        fast = fast - rate * g * min(1, max_norm / norm(g))

    It is first order: outer gradients reach the learned initial weights and the learned `rate`, but do
    not pass through `g`. `up` starts at 0, so an adapter that is untrained and unwritten adds nothing.

    Args:
        layers: The input and output width of each adapted layer, by name.
        rank: The inner width of `down @ up`.
        rate: The initial value of the write's learning rate.
        max_norm: The norm that each example's gradient is clipped to.
        rngs: The random streams. Its `params` stream initializes the parameters.
        param_dtype: The parameters' dtype.

    Examples:
        The gradient is clipped here, so each example moves by `rate * max_norm`.

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_impl.memory import EpisodicAdapter
        >>> adapter = EpisodicAdapter({"mlp": (6, 6)}, rank=2, rate=0.5, max_norm=0.1, rngs=nnx.Rngs(0))
        >>> x = jnp.ones((2, 5, 6))
        >>> def loss_fn(fast):
        ...     return ((adapter(x, fast["mlp"]) - 100) ** 2).sum((1, 2))
        >>> adapter.init_weights(2)["mlp"].up.any().item()
        False
        >>> fast = adapter.write(loss_fn, batch_size=2)
        >>> [round(jnp.linalg.norm(up).item(), 3) for up in fast["mlp"].up]
        [0.05, 0.05]

    References:
        Finn, Abbeel and Levine, [Model-Agnostic Meta-Learning for Fast Adaptation of Deep
        Networks](https://arxiv.org/abs/1703.03400), 2017

        Hu et al., [LoRA: Low-Rank Adaptation of Large Language
        Models](https://arxiv.org/abs/2106.09685), 2021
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
        """Computes `x @ down @ up`, to be added to the output of one adapted layer.

        Args:
            x: The layer's input, `[B, T, d_in]`.
            fast: That layer's entry in the result of `write` or `init_weights`.

        Returns:
            `[B, T, d_out]`, in the dtype of `x`.
        """
        shape = len(fast.down), "T", fast.down.shape[1]
        check_array("x", x, "floating", shape, " to match the fast weights")
        return (widen(x) @ fast.down @ fast.up).astype(jnp.result_type(x))

    def init_weights(self, batch_size: int) -> FastWeights:
        """Gives each example the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `LowRank` for each layer, by name, in at least float32.
        """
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
        """Takes one clipped gradient step on each example's loss.

        Args:
            loss_fn: Runs the model with the fast weights that it is given, and returns a `[B]` loss. An
                example's loss must depend on no other example's weights.
            batch_size: The number of examples.
            fast: An earlier write's result, to continue from. It defaults to `init_weights`.

        Returns:
            The new `LowRank` for each layer, by name.

        Raises:
            ValueError: If `loss_fn` does not return one loss for each example.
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
