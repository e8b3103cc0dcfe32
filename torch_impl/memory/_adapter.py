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
    """Adds `x @ down @ up` to some feed-forward layers, with a `down` and `up` for each example.

    They are the learned initial weights less `rate * g * min(1, max_norm / norm(g))`, where `g` is the
    gradient of the example's own loss over all layers. Outer gradients reach the initial weights and the
    rate, but do not pass through `g`. `up` starts at 0, so an untrained, unwritten adapter adds nothing.

    Example:
        >>> adapter, x = EpisodicAdapter({"mlp": (6, 6)}, rank=2, rate=0.1), torch.randn(3, 5, 6)
        >>> loss_fn = lambda fast: (adapter(x, fast["mlp"]) - 1).square().mean((1, 2))
        >>> (loss_fn(adapter.write(loss_fn, 3)) < loss_fn(adapter.init_weights(3))).tolist()
        [True, True, True]

    Args:
        layers: Each adapted layer's input and output width, by name.
        rate: The learned rate's first value.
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
        nn.init.constant_(self.log_rate, math.log(self._initial_rate))
        for down, up in zip(self.down, self.up, strict=True):
            nn.init.normal_(down, 0, len(down) ** -0.5)
            nn.init.zeros_(up)

    def forward(
        self, x: Float[Tensor, "B T d_in"], fast: LowRank[Tensor]
    ) -> Float[Tensor, "B T d_out"]:
        """What to add to the layer's output."""
        shape = len(fast.down), "T", fast.down.shape[1]
        check_array("x", x, "floating", shape, " to match the fast weights")
        with without_autocast(x):
            return (x.to(fast.down.dtype) @ fast.down @ fast.up).to(x.dtype)

    def init_weights(self, batch_size: int) -> FastWeights:
        """The fast weights before any write."""
        return self._by_layer([widen(x).expand(batch_size, -1, -1) for x in (*self.down, *self.up)])

    def write(
        self,
        loss_fn: Callable[[FastWeights], Float[Tensor, "B"]],
        batch_size: int,
        fast: FastWeights | None = None,
    ) -> FastWeights:
        """`loss_fn` runs the model with the given fast weights. No `.grad` is touched.

        Args:
            fast: An earlier write's, to step on from.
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
