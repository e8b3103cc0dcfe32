"""A JAX port of several decoders of transformers 5, with the parts that a short example never reaches.

It keeps the original's names and layouts, and reads every size from the original's config.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

Params = dict[str, Array]
Cache = list[tuple[Array, Array]]


def logits(
    config: Any, params: Params, tokens: Int[Array, "B T"], mask: Int[Array, "B T"]
) -> Float[Array, "B T V"]:
    return _forward(config, params, tokens, mask, None, 0)[0]


def decoded(
    config: Any, params: Params, tokens: Int[Array, "B T"], mask: Int[Array, "B T"]
) -> Float[Array, "B T V"]:
    """The same logits, with the last two tokens decoded one at a time."""
    prompt = max(tokens.shape[1] - 2, 1)
    first, cache = _forward(config, params, tokens[:, :prompt], mask[:, :prompt], None, 0)
    parts = [first]
    for past in range(prompt, tokens.shape[1]):
        seen = mask[:, : past + 1]
        part, cache = _forward(config, params, tokens[:, past : past + 1], seen, cache, past)
        parts.append(part)
    return jnp.concatenate(parts, 1)


def _forward(
    config: Any, params: Params, tokens: Array, mask: Array, cache: Cache | None, past: int
) -> tuple[Array, Cache]:
    x = params["model.embed_tokens.weight"][tokens]
    if config.model_type == "gemma3_text":
        x = x * np.float32(config.hidden_size**0.5)
    positions = past + jnp.arange(tokens.shape[1])
    written = []
    for layer in range(config.num_hidden_layers):
        own = _within(params, f"model.layers.{layer}.")
        normed = _norm(config, x, own.get("input_layernorm.weight"))
        attended, stored = _attention(
            config,
            _within(own, "self_attn."),
            layer,
            normed,
            mask,
            positions,
            cache and cache[layer],
        )
        written.append(stored)
        x = _rest_of_layer(config, own, x, attended)
    x = _norm(config, x, params.get("model.norm.weight"))
    return x @ params.get("lm_head.weight", params["model.embed_tokens.weight"]).T, written


def _rest_of_layer(config: Any, params: Params, x: Array, attended: Array) -> Array:
    gain = params.get("post_attention_layernorm.weight")
    if config.model_type == "gemma3_text":
        x = x + _norm(config, attended, gain)
        y = _mlp(config, params, _norm(config, x, params["pre_feedforward_layernorm.weight"]))
        return x + _norm(config, y, params["post_feedforward_layernorm.weight"])
    feed_forward = _experts if config.model_type == "gpt_oss" else _mlp
    return x + attended + feed_forward(config, params, _norm(config, x + attended, gain))


def _attention(
    config: Any, params: Params, layer: int, x: Array, mask: Array, positions: Array, cached: Any
) -> tuple[Array, tuple[Array, Array]]:
    q, k, v = (_linear(params, f"{name}_proj", x) for name in "qkv")
    if limit := getattr(config, "clip_qkv", None):
        q, k = jnp.clip(q, -limit, limit), jnp.clip(k, -limit, limit)
        v = jnp.clip(v, -limit, limit)
    q, k, v = (y.reshape(*x.shape[:2], config.num_attention_heads, -1) for y in (q, k, v))
    if "q_norm.weight" in params:
        q, k = _norm(config, q, params["q_norm.weight"]), _norm(config, k, params["k_norm.weight"])
    kind = (getattr(config, "layer_types", None) or ["full_attention"] * (layer + 1))[layer]
    if getattr(config, "no_rope_layers", [True] * (layer + 1))[layer]:
        q, k = (_rotate(config, kind, y, positions, mask.shape[1]) for y in (q, k))
    else:
        steps = (positions + 1) // config.floor_scale
        q = q * (1 + config.attn_scale * jnp.log1p(steps.astype(q.dtype)))[:, None, None]
    if cached:
        k, v = jnp.concatenate([cached[0], k], 1), jnp.concatenate([cached[1], v], 1)
    width = getattr(config, "query_pre_attn_scalar", q.shape[-1])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / width**0.5
    scores = jnp.where(_visible(config, kind, mask, positions), scores, -1e30)
    if "sinks" in params:
        sinks = jnp.broadcast_to(params["sinks"][:, None, None], (*scores.shape[:3], 1))
        scores = jnp.concatenate([scores, sinks], -1)
    weights = jax.nn.softmax(scores)[..., : k.shape[1]]
    attended = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*x.shape[:2], -1)
    return _linear(params, "o_proj", attended), (k, v)


def _visible(config: Any, kind: str, mask: Array, positions: Array) -> Bool[Array, "B 1 Q K"]:
    queries, keys = positions[:, None], jnp.arange(mask.shape[1])
    visible = (keys <= queries) & (mask[:, None, None, :] != 0)
    if kind == "sliding_attention":
        visible &= queries - keys < config.sliding_window
    if kind == "chunked_attention":
        start = mask.argmax(1)[:, None, None, None]  # chunks are counted from the first real token
        size = config.attention_chunk_size
        visible &= (queries - start) // size == (keys - start) // size
    return visible


def _rotate(config: Any, kind: str, x: Array, positions: Array, length: int) -> Array:
    rope, half = config.rope_parameters.get(kind, config.rope_parameters), x.shape[-1] // 2
    frequencies, gain = rope["rope_theta"] ** (-np.arange(half) / half), 1.0
    if rope["rope_type"] == "longrope":
        trained = rope["original_max_position_embeddings"]
        factors = rope["long_factor"] if length > trained else rope["short_factor"]
        frequencies = frequencies / np.array(factors)
        gain = math.sqrt(1 + math.log(rope["factor"]) / math.log(trained))
    angles = positions[:, None, None].astype(x.dtype) * frequencies
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    if config.model_type == "llama4_text":
        a, b = x[..., 0::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _mlp(config: Any, params: Params, x: Array) -> Array:
    own = _within(params, "mlp.") or _within(params, "feed_forward.")
    activation: Any = jax.nn.gelu if config.model_type == "gemma3_text" else jax.nn.silu
    gate, up = _linear(own, "gate_proj", x), _linear(own, "up_proj", x)
    return _linear(own, "down_proj", activation(gate) * up)


def _experts(config: Any, params: Params, x: Array) -> Array:
    own = _within(params, "mlp.experts.")
    scores = _linear(params, "mlp.router", x)
    best, chosen = jax.lax.top_k(scores, config.num_experts_per_tok)
    shares = (jax.nn.softmax(best)[..., None] * jax.nn.one_hot(chosen, scores.shape[-1])).sum(-2)
    hidden = jnp.einsum("btd,edf->btef", x, own["gate_up_proj"]) + own["gate_up_proj_bias"]
    gate = jnp.minimum(hidden[..., 0::2], config.swiglu_limit)
    up = jnp.clip(hidden[..., 1::2], -config.swiglu_limit, config.swiglu_limit)
    gated = (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)
    results = jnp.einsum("btef,efd->bted", gated, own["down_proj"]) + own["down_proj_bias"]
    return (shares[..., None] * results).sum(-2)


def _norm(config: Any, x: Array, gain: Array | None) -> Array:
    if gain is None:
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    unit = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps)
    return unit * (1 + gain if config.model_type == "gemma3_text" else gain)


def _linear(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", 0)


def _within(params: Params, prefix: str) -> Params:
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}
