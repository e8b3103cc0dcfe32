"""One block of the transformer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.memory import NeuralMemory
from jax_impl.models._layers import Layers
from twinspec.models import ROTARY_BASE, VLMSettings


class Slab(nnx.Module):
    """Attention, an optional memory and a gated MLP, each added to the stream after an RMS norm."""

    def __init__(self, settings: VLMSettings, remembers: bool, make: Layers) -> None:
        width = settings.width
        self.attn_norm = make.norm(width)
        self.attn = Attention(settings, make)
        self.mlp_norm = make.norm(width)
        self.mlp = GatedMLP(settings, make)
        self.remembers = remembers
        if remembers:
            self.memory_norm = make.norm(width)
            self.memory = NeuralMemory(
                width, heads=settings.heads, chunk_size=settings.memory_chunk, **make._asdict()
            )

    def __call__(
        self, x: Float[Array, "B T D"], present: Bool[Array, "B T"]
    ) -> Float[Array, "B T D"]:
        x += self.attn(self.attn_norm(x), present)
        if self.remembers:
            x += self.memory(self.memory_norm(x), mask=present)[0]
        return x + self.mlp(self.mlp_norm(x))


class Attention(nnx.Module):
    """Causal, with rotary positions (Su et al., 2021) that count only what is present."""

    def __init__(self, settings: VLMSettings, make: Layers) -> None:
        self.heads = settings.heads
        self.q, self.k, self.v, self.out = (
            make.linear(settings.width, settings.width) for _ in range(4)
        )

    def __call__(
        self, x: Float[Array, "B T D"], present: Bool[Array, "B T"]
    ) -> Float[Array, "B T D"]:
        # Written out, since `jax.nn.dot_product_attention` narrows a float64 softmax.
        q, k, v = (
            layer(x).reshape(*x.shape[:2], self.heads, x.shape[2] // self.heads)
            for layer in (self.q, self.k, self.v)
        )
        wide = wide_dtype(x)
        place = jnp.arange(x.shape[1])
        q, k = (_rotated(part.astype(wide), jnp.cumsum(present, axis=1)) for part in (q, k))
        scores = jnp.einsum("bqhe,bkhe->bhqk", q, k) * q.shape[-1] ** -0.5
        behind = (place[:, None] - place[None])[None, None]
        visible = (behind == 0) | ((behind > 0) & present[:, None, None])  # no row is left empty
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype)
        return self.out(jnp.einsum("bhqk,bkhe->bqhe", weights, v).reshape(x.shape))


class GatedMLP(nnx.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, settings: VLMSettings, make: Layers) -> None:
        self.gate = make.linear(settings.width, settings.mlp_width)
        self.up = make.linear(settings.width, settings.mlp_width)
        self.down = make.linear(settings.mlp_width, settings.width)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def _rotated(x: Float[Array, "B T H E"], position: Array) -> Float[Array, "B T H E"]:
    half = x.shape[-1] // 2
    rates = jnp.power(ROTARY_BASE, -jnp.arange(half, dtype=x.dtype) / half)
    angles = position.astype(x.dtype)[..., None, None] * jnp.tile(rates, 2)[None, None, None]
    quarter_turn = jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1)
    return x * jnp.cos(angles) + quarter_turn * jnp.sin(angles)
