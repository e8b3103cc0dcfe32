"""One block of the transformer."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.memory import NeuralMemory
from twinspec.models import NORM_EPSILON, ROTARY_BASE, VLMSettings


class Slab(nn.Module):
    """Attention, an optional memory and a gated MLP, each added to the stream after an RMS norm."""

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
        self, x: Float[Tensor, "B T D"], present: Bool[Tensor, "B T"]
    ) -> Float[Tensor, "B T D"]:
        x = x + self.attn(self.attn_norm(x), present)
        if self.remembers:
            x = x + self.memory(self.memory_norm(x), mask=present)[0]
        out: Tensor = x + self.mlp(self.mlp_norm(x))
        return out


class Attention(nn.Module):
    """Causal, with rotary positions (Su et al., 2021) that count only what is present."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.head_width = settings.head_width
        self.q, self.k, self.v, self.out = (
            nn.Linear(settings.width, settings.width, bias=False) for _ in range(4)
        )

    def forward(
        self, x: Float[Tensor, "B T D"], present: Bool[Tensor, "B T"]
    ) -> Float[Tensor, "B T D"]:
        # Under tensor parallelism these hold only some of the heads.
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        itself = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)  # no row is left empty
        visible = (present[:, None, None] | itself).tril()
        turns = self._turns(present, torch.promote_types(x.dtype, torch.float32))
        mixed = F.scaled_dot_product_attention(_rotated(q, *turns), _rotated(k, *turns), v, visible)
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out

    def _turns(self, present: Bool[Tensor, "B T"], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Computed afresh, since casting the model would round a buffer of frequencies."""
        exponents = (
            torch.arange(0, self.head_width, 2, dtype=dtype, device=present.device)
            / self.head_width
        )
        angles = present.cumsum(1)[:, None, :, None] * ROTARY_BASE**-exponents
        return angles.cos(), angles.sin()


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


def _rotated(x: Float[Tensor, "B H T E"], cos: Tensor, sin: Tensor) -> Float[Tensor, "B H T E"]:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
