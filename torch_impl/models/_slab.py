"""One block of the transformer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl._sums import wide_dtype
from torch_impl.memory import NeuralMemory
from twinspec.models import NORM_EPSILON, ROTARY_BASE, VLMSettings


class Slab(nn.Module):
    """A pre-norm block: attention, an optional memory and a gated MLP, each with a residual."""

    def __init__(self, settings: VLMSettings, remembers: bool) -> None:
        super().__init__()
        width = settings.width
        self.attn_norm = nn.RMSNorm(width, NORM_EPSILON)
        self.attn = Attention(settings)
        self.mlp_norm = nn.RMSNorm(width, NORM_EPSILON)
        self.mlp = GatedMLP(settings)
        self.remembers = remembers
        if remembers:
            self.memory_norm = nn.RMSNorm(width, NORM_EPSILON)
            self.memory = NeuralMemory(
                width, heads=settings.heads, chunk_size=settings.memory_chunk
            )

    def forward(
        self, x: Float[Tensor, "B T D"], mask: Bool[Tensor, "B T"]
    ) -> Float[Tensor, "B T D"]:
        x = x + self.attn(self.attn_norm(x), mask)
        if self.remembers:
            x = x + self.memory(self.memory_norm(x), mask=mask)[0]
        out: Tensor = x + self.mlp(self.mlp_norm(x))
        return out


class Attention(nn.Module):
    """Causal self-attention, with rotary positions (Su et al., 2021) that skip masked tokens."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.head_width = settings.head_width
        self.q, self.k, self.v, self.out = (
            nn.Linear(settings.width, settings.width, bias=False) for _ in range(4)
        )

    def forward(
        self, x: Float[Tensor, "B T D"], mask: Bool[Tensor, "B T"]
    ) -> Float[Tensor, "B T D"]:
        # Under tensor parallelism these hold only some of the heads.
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        rotation = _rotation(mask, self.head_width, wide_dtype(x.dtype))
        q, k = _rotate(q, rotation), _rotate(k, rotation)
        # Each position attends to itself, so that no row of the softmax is empty.
        diagonal = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        visible = (mask[:, None, None] | diagonal).tril()
        attended = F.scaled_dot_product_attention(q, k, v, visible)
        out: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return out


class GatedMLP(nn.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.gate = nn.Linear(settings.width, settings.mlp_width, bias=False)
        self.up = nn.Linear(settings.width, settings.mlp_width, bias=False)
        self.down = nn.Linear(settings.mlp_width, settings.width, bias=False)

    def forward(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T D"]:
        out: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return out


class _Rotation(NamedTuple):
    cos: Float[Tensor, "B 1 T half"]
    sin: Float[Tensor, "B 1 T half"]


def _rotation(mask: Bool[Tensor, "B T"], head_width: int, dtype: torch.dtype) -> _Rotation:
    """Computed in every call, since casting the model would round a buffer of frequencies."""
    exponents = torch.arange(0, head_width, 2, dtype=dtype, device=mask.device) / head_width
    angles = mask.cumsum(1)[:, None, :, None] * ROTARY_BASE**-exponents
    return _Rotation(angles.cos(), angles.sin())


def _rotate(x: Float[Tensor, "B H T E"], rotation: _Rotation) -> Float[Tensor, "B H T E"]:
    (first, second), (cos, sin) = x.chunk(2, -1), rotation
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
