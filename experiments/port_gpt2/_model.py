"""GPT-2 (Radford et al., 2019) in Flax, under the names that its checkpoints use."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

Mistake = Literal["epsilon", "gelu", "scale", "transpose", "stop_gradient"]


class Attention(nnx.Module):
    def __init__(self, config: Any, mistake: Mistake | None, rngs: nnx.Rngs) -> None:
        self.c_attn = nnx.Linear(config.n_embd, 3 * config.n_embd, rngs=rngs)
        projection = _TransposedLinear if mistake == "transpose" else nnx.Linear
        self.c_proj = projection(config.n_embd, config.n_embd, rngs=rngs)
        self.heads, self.mistake = config.n_head, mistake

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        batch, length, width = x.shape
        query, key, value = jnp.unstack(
            self.c_attn(x).reshape(batch, length, 3, self.heads, -1), axis=2
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key)
        scores /= (width if self.mistake == "scale" else width // self.heads) ** 0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(length, dtype=bool))
        return self.c_proj(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, config: Any, mistake: Mistake | None, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(config.n_embd, 4 * config.n_embd, rngs=rngs)
        self.c_proj = nnx.Linear(4 * config.n_embd, config.n_embd, rngs=rngs)
        self.mistake = mistake

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=self.mistake != "gelu"))


class Block(nnx.Module):
    def __init__(self, config: Any, mistake: Mistake | None, rngs: nnx.Rngs) -> None:
        self.ln_1 = _norm(config, rngs)
        self.attn = Attention(config, mistake, rngs)
        self.ln_2 = _norm(
            config, rngs, _FrozenVarianceNorm if mistake == "stop_gradient" else nnx.LayerNorm
        )
        self.mlp = Mlp(config, mistake, rngs)
        if mistake == "epsilon":
            self.ln_1.epsilon = 1e-6

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nnx.Module):
    """`mistakes` maps the index of a block to the mistake that is made in it."""

    def __init__(self, config: Any, mistakes: dict[int, Mistake], rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.h = nnx.List([Block(config, mistakes.get(i), rngs) for i in range(config.n_layer)])
        self.ln_f = _norm(config, rngs)

    def __call__(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1])[None])
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def _norm(config: Any, rngs: nnx.Rngs, kind: type[nnx.LayerNorm] = nnx.LayerNorm) -> nnx.LayerNorm:
    return kind(
        config.n_embd, epsilon=config.layer_norm_epsilon, use_fast_variance=False, rngs=rngs
    )


class _TransposedLinear(nnx.Linear):
    """Treats the checkpoint's matrix as an `nn.Linear` weight, although GPT-2 stores it transposed."""

    def __call__(self, inputs: Array, *_: Any, **__: Any) -> Array:
        bias: Any = self.bias
        return jnp.add(inputs @ self.kernel[...].T, bias[...])


class _FrozenVarianceNorm(nnx.LayerNorm):
    """A layer norm with a correct forward pass, and no gradient through the variance."""

    def __call__(self, x: Array, *_: Any, **__: Any) -> Array:
        layer: Any = self
        std = jnp.sqrt(jax.lax.stop_gradient(x.var(-1, keepdims=True)) + self.epsilon)
        return jnp.add((x - x.mean(-1, keepdims=True)) / std * layer.scale[...], layer.bias[...])
