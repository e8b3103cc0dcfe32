"""Low-rank fast weights that each example writes for itself."""

import math
from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl.memory._network import widen, without_autocast
from twinspec.checks import check_array
from twinspec.memory import (
    ADAPTER_RANK,
    LowRank,
    check_adapter,
    check_fast_weights,
    check_source_losses,
)

FastWeights = dict[str, LowRank[Tensor]]


class EpisodicAdapter(nn.Module):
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

    Examples:
        The gradient is clipped here, so each example moves by `rate * max_norm`.

        >>> import torch
        >>> from torch_impl.memory import EpisodicAdapter
        >>> adapter = EpisodicAdapter({"mlp": (6, 6)}, rank=2, rate=0.5, max_norm=0.1)
        >>> x = torch.ones((2, 5, 6))
        >>> def loss_fn(fast):
        ...     return ((adapter(x, fast["mlp"]) - 100) ** 2).sum((1, 2))
        >>> adapter.init_weights(2)["mlp"].up.any().item()
        False
        >>> fast = adapter.write(loss_fn, batch_size=2)
        >>> [round(torch.linalg.norm(up).item(), 3) for up in fast["mlp"].up]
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
    ) -> None:
        super().__init__()
        check_adapter(layers, rank, rate, max_norm)
        self.names = tuple(layers)
        self.max_norm = max_norm
        self._initial_rate = rate
        self.down = nn.ParameterList(torch.empty(inputs, rank) for inputs, _ in layers.values())
        self.up = nn.ParameterList(torch.empty(rank, outputs) for _, outputs in layers.values())
        self.log_rate = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `down` from a normal distribution, sets `up` to 0, and resets the learning rate.

        Examples:
            >>> from torch_impl.memory import EpisodicAdapter
            >>> adapter = EpisodicAdapter({"mlp": (6, 6)}, rate=0.5)
            >>> adapter.reset_parameters()
            >>> round(adapter.log_rate.exp().item(), 3)
            0.5
        """
        nn.init.constant_(self.log_rate, math.log(self._initial_rate))
        for down, up in zip(self.down, self.up, strict=True):
            nn.init.normal_(down, 0, len(down) ** -0.5)
            nn.init.zeros_(up)

    def forward(
        self, x: Float[Tensor, "B T d_in"], fast: LowRank[Tensor]
    ) -> Float[Tensor, "B T d_out"]:
        """Computes `x @ down @ up`, to be added to the output of one adapted layer.

        Args:
            x: The layer's input, `[B, T, d_in]`.
            fast: That layer's entry in the result of `write` or `init_weights`.

        Returns:
            `[B, T, d_out]`, in the dtype of `x`.
        """
        shape = len(fast.down), "T", fast.down.shape[1]
        check_array("x", x, "floating", shape, " to match the fast weights")
        with without_autocast(x):
            return (x.to(fast.down.dtype) @ fast.down @ fast.up).to(x.dtype)

    def init_weights(self, batch_size: int) -> FastWeights:
        """Gives each example the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `LowRank` for each layer, by name, in at least float32.
        """
        return self._by_layer([widen(x).expand(batch_size, -1, -1) for x in (*self.down, *self.up)])

    def write(
        self,
        loss_fn: Callable[[FastWeights], Float[Tensor, "B"]],
        batch_size: int,
        fast: FastWeights | None = None,
    ) -> FastWeights:
        """Takes one clipped gradient step on each example's loss.

        It works under `no_grad`, and does not touch any parameter's `.grad`.

        Args:
            loss_fn: Runs the model with the fast weights that it is given, and returns a `[B]` loss. An
                example's loss must depend on no other example's weights.
            batch_size: The number of examples.
            fast: An earlier write's result, to continue from. It defaults to `init_weights`.

        Returns:
            The new `LowRank` for each layer, by name.

        Raises:
            ValueError: If `loss_fn` does not return one loss for each example, or its result has no gradient.
        """
        initial = self.init_weights(batch_size)
        fast = initial if fast is None else fast
        check_fast_weights(fast, initial)
        start = [fast[name][part] for part in (0, 1) for name in self.names]
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [x.detach().clone().requires_grad_() for x in start]
            losses = loss_fn(self._by_layer(leaves))
            check_source_losses(losses, batch_size)
            if not losses.requires_grad:
                raise ValueError("what loss_fn returns does not depend on the fast weights")
            grads = torch.autograd.grad(losses.sum(), leaves, materialize_grads=True)
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
        step_sizes = widen(self.log_rate).exp() * self.max_norm / norms.clamp(min=self.max_norm)
        return self._by_layer(
            [x - step_sizes[:, None, None] * grad for x, grad in zip(start, grads, strict=True)]
        )

    def _by_layer(self, downs_then_ups: list[Tensor]) -> FastWeights:
        return {
            name: LowRank(*downs_then_ups[index :: len(self.names)])
            for index, name in enumerate(self.names)
        }
