"""One block of the transformer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jax_impl._dtypes import wide_dtype
from jax_impl.memory import NeuralMemory
from jax_impl.models._layers import Layers
from twinspec.models import ROTARY_BASE, VLMSettings


class Slab(nnx.Module):
    """A pre-norm block: attention, an optional memory and a gated MLP, each with a residual."""

    def __init__(self, settings: VLMSettings, remembers: bool, layers: Layers) -> None:
        width = settings.width
        self.attn_norm = layers.norm(width)
        self.attn = Attention(settings, layers)
        self.mlp_norm = layers.norm(width)
        self.mlp = GatedMLP(settings, layers)
        self.remembers = remembers
        if remembers:
            self.memory_norm = layers.norm(width)
            self.memory = NeuralMemory(
                width, heads=settings.heads, chunk_size=settings.memory_chunk, **layers._asdict()
            )

    def __call__(self, x: Float[Array, "B T D"], mask: Bool[Array, "B T"]) -> Float[Array, "B T D"]:
        x += self.attn(self.attn_norm(x), mask)
        if self.remembers:
            x += self.memory(self.memory_norm(x), mask=mask)[0]
        return x + self.mlp(self.mlp_norm(x))


class Attention(nnx.Module):
    """Causal self-attention, with rotary positions (Su et al., 2021) that skip masked tokens."""

    def __init__(self, settings: VLMSettings, layers: Layers) -> None:
        self.heads = settings.heads
        self.q, self.k, self.v, self.out = (
            layers.linear(settings.width, settings.width) for _ in range(4)
        )

    def __call__(self, x: Float[Array, "B T D"], mask: Bool[Array, "B T"]) -> Float[Array, "B T D"]:
        q, k, v = (
            layer(x).reshape(*x.shape[:2], self.heads, x.shape[2] // self.heads)
            for layer in (self.q, self.k, self.v)
        )
        dtype = wide_dtype(x)
        rotation = _rotation(mask, q.shape[-1], dtype)
        q, k = _rotate(q.astype(dtype), rotation), _rotate(k.astype(dtype), rotation)
        # Each position attends to itself, so that no row of the softmax is empty.
        position = jnp.arange(x.shape[1])
        distance = (position[:, None] - position[None])[None, None]
        visible = (distance == 0) | ((distance > 0) & mask[:, None, None])
        # Written out, since `jax.nn.dot_product_attention` computes a float64 softmax in float32.
        scores = jnp.einsum("bqhe,bkhe->bhqk", q, k) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype)
        return self.out(jnp.einsum("bhqk,bkhe->bqhe", weights, v).reshape(x.shape))


class GatedMLP(nnx.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, settings: VLMSettings, layers: Layers) -> None:
        self.gate = layers.linear(settings.width, settings.mlp_width)
        self.up = layers.linear(settings.width, settings.mlp_width)
        self.down = layers.linear(settings.mlp_width, settings.width)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class _Rotation(NamedTuple):
    cos: Float[Array, "B T 1 E"]
    sin: Float[Array, "B T 1 E"]


def _rotation(mask: Bool[Array, "B T"], head_width: int, dtype: Any) -> _Rotation:
    half = head_width // 2
    frequencies = jnp.power(ROTARY_BASE, -jnp.arange(half, dtype=dtype) / half)
    position = jnp.cumsum(mask, axis=1).astype(dtype)
    angles = position[..., None, None] * jnp.tile(frequencies, 2)[None, None, None]
    return _Rotation(jnp.cos(angles), jnp.sin(angles))


def _rotate(x: Float[Array, "B T H E"], rotation: _Rotation) -> Float[Array, "B T H E"]:
    half = x.shape[-1] // 2
    rotated_half = jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1)
    return x * rotation.cos + rotated_half * rotation.sin
