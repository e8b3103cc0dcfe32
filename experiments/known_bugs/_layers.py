"""The sizes, the example and the attention layer that the cases share."""

import torch
from torch import Tensor, nn

VOCABULARY, WIDTH, HEADS = 32, 16, 2
BASE = 10_000.0


def tokens() -> Tensor:
    return torch.randint(VOCABULARY, (1, 6))


def features() -> Tensor:
    return torch.randn(1, 6, WIDTH)


def rotate(x: Tensor, positions: Tensor, base: float = BASE) -> Tensor:
    """The rotary embedding that pairs the first half of each head with the second."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * base ** -(torch.arange(half, dtype=x.dtype) / half)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    """One layer's weights. Each case writes its own forward pass."""

    def __init__(self, heads: int = HEADS, key_heads: int = HEADS) -> None:
        super().__init__()
        self.head_size = WIDTH // heads
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, key_heads * self.head_size, bias=False)
        self.value = nn.Linear(WIDTH, key_heads * self.head_size, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def project(self, x: Tensor) -> list[Tensor]:
        layers = self.query, self.key, self.value
        return [layer(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in layers]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
        """Without `visible`, it uses torch's own causal mask."""
        mixed = nn.functional.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, enable_gqa=q.shape[1] != k.shape[1]
        )
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result
