"""The memory as a sequence layer."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from torch_impl._masks import as_mask
from torch_impl.memory._network import unit, widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first
from torch_impl.memory._scan import memory_scan
from torch_impl.memory._state import init_state
from twinspec.memory import GATE_BIASES, LayerSettings, MemoryState, check_layer


class NeuralMemory(nn.Module):
    """A causal layer that remembers at a constant cost for each token. `LayerSettings` lists the options.

        q, k, v = unit(conv(x W_qkv)), for each head
        rate, momentum, decay = sigmoid(x W_gates + bias)
        lr = rate * max_rate * (1 - momentum) / chunk_size
        y = (rms_norm(memory_scan(q, k, v)) * sigmoid(x W_gate + bias)) W_out

    Example:
        >>> layer, x = NeuralMemory(8, heads=2, chunk_size=4), torch.randn(3, 10, 8)
        >>> _, state = layer(x[:, :6])
        >>> torch.allclose(layer(x[:, 6:], state)[0], layer(x)[0][:, 6:], atol=1e-5)
        True
    """

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__()
        self.settings = settings = LayerSettings(dim=dim, **options)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.taps = nn.Parameter(torch.empty(settings.conv_size, 3 * dim))
        self.gates = nn.Linear(dim, 3 * settings.heads, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(settings.heads, 3))
        self.initial = nn.ParameterList(
            torch.empty(settings.heads, *shape) for shape, _ in settings.layers()
        )
        self.output_gate = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Keys start as the queries' projection, so that a token finds where it stood before."""
        by_head = torch.unflatten(self.qkv.weight, 0, (self.settings.heads, 3, -1))
        queries, keys, _ = by_head.unbind(1)
        keys.copy_(queries)
        self.taps.normal_(*self.settings.first_taps)
        self.gate_bias.copy_(torch.tensor(GATE_BIASES))
        for layer, (_, deviation) in zip(self.initial, self.settings.layers(), strict=True):
            layer.normal_(0, deviation)

    def init_state(self, batch_size: int) -> MemoryState[Tensor]:
        """The learned initial memories. Example `b`'s head `h` is row `b * heads + h`."""
        state = init_state([layer.repeat(batch_size, 1, 1) for layer in self.initial])
        shape = len(state.position), self.settings.conv_size - 1, 3 * self.settings.head_dim
        return _with_recent(state, state.weights[0].new_zeros(shape))

    def forward(
        self,
        x: Float[Tensor, "B T dim"],
        state: MemoryState[Tensor] | None = None,
        mask: Shaped[Tensor, "B T"] | None = None,
    ) -> tuple[Float[Tensor, "B T dim"], MemoryState[Tensor]]:
        settings = self.settings
        check_layer(settings, x, state, mask)
        state = self.init_state(len(x)) if state is None else state
        if not x.numel():
            return self.output(x), state  # as empty, but with a backward pass
        if mask is not None:
            mask = as_mask("mask", mask)
            x = torch.where(mask[..., None], x, 0)
        mixed, recent = self._convolve(widen(self.qkv(x)), self._joined(state.recent), mask)
        q, k, v = self._by_head(F.silu(mixed) if settings.silu else mixed).chunk(3, -1)
        q, k, v = unit(q), unit(k), v if settings.silu else unit(v)
        gates = self._by_head(widen(self.gates(x)) + self.gate_bias.flatten()).sigmoid()
        rate, momentum, decay = gates.unbind(-1)
        momentum = momentum * settings.momentum
        decay = decay * settings.decay
        lr = rate * (1 - momentum) * (settings.max_rate / settings.chunk_size)
        y, state = memory_scan(
            q,
            k,
            v,
            state,
            lr=lr,
            momentum=momentum,
            decay=decay,
            chunk_size=settings.chunk_size,
            mask=None if mask is None else mask.repeat_interleave(settings.heads, 0),
            recompute=settings.recompute,
        )
        y = self._joined(F.rms_norm(y, y.shape[-1:], eps=settings.read_epsilon))
        opening = self.output_gate(x).sigmoid()
        state = _with_recent(state, self._by_head(recent))
        return self.output((y * opening).to(opening.dtype)), state

    def _by_head(self, x: Float[Tensor, "B T heads*D"]) -> Float[Tensor, "B*heads T D"]:
        return torch.unflatten(x, -1, (self.settings.heads, -1)).transpose(1, 2).flatten(0, 1)

    def _joined(self, x: Any) -> Float[Tensor, "B T heads*D"]:
        return torch.unflatten(x, 0, (-1, self.settings.heads)).transpose(1, 2).flatten(2)

    def _convolve(
        self, x: Float[Tensor, "B T 3*dim"], recent: Tensor, mask: Bool[Tensor, "B T"] | None
    ) -> tuple[Float[Tensor, "B T 3*dim"], Float[Tensor, "B taps-1 3*dim"]]:
        """Over the unmasked tokens alone. Also returns the next `recent`."""
        if mask is not None:
            x = pick(x, unmasked_first(mask), torch.ones_like(mask))
        line = torch.cat([recent, x], 1)
        # As an image one pixel high, channels last: conv1d would transpose it.
        with without_autocast(x):
            kernel = self.taps.T[:, None, None].to(line.dtype)
            image = line[:, None].permute(0, 3, 1, 2)
            mixed = F.conv2d(image, kernel, groups=len(kernel))[:, :, 0].mT
        if mask is None:
            return mixed, line[:, x.shape[1] :].clone()
        latest = mask.sum(1, keepdim=True) + torch.arange(recent.shape[1], device=x.device)
        return pick(mixed, mask.cumsum(1) - 1, mask), pick(line, latest, latest >= 0)


def _with_recent(state: MemoryState[Tensor], recent: Tensor) -> MemoryState[Tensor]:
    # torch 2.11 cannot return the result of `_replace` from compiled code.
    return MemoryState(*state[:-1], recent)
