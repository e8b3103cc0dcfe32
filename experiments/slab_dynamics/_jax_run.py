"""The transformer and its training loop in JAX."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from experiments.slab_dynamics._weights import HEADS, Weights
from jax_impl.optim import StepStats, slab_adamw, step_stats


def train(
    start: Weights, slabs: int, batches: Iterable[Any], **settings: Any
) -> Iterator[tuple[float, StepStats]]:
    tx = slab_adamw(start, **settings)

    @jax.jit
    def step(weights: dict[str, Array], state: Any, batch: Array) -> Any:
        loss, grads = jax.value_and_grad(_loss)(weights, slabs, batch)
        updates, state = tx.update(grads, state, weights)
        stats = step_stats(weights, grads, updates, plan=tx.plan)
        return optax.apply_updates(weights, updates), state, loss, stats

    weights, state = start, tx.init(start)
    for batch in batches:
        weights, state, loss, stats = step(weights, state, batch)
        yield float(loss), stats


def _loss(weights: dict[str, Array], slabs: int, tokens: Int[Array, "B T+1"]) -> Float[Array, ""]:
    def norm(x: Array, name: str) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.scale"]

    x = weights["embed.tokens"][tokens[:, :-1]] + weights["embed.positions"]
    for slab in (f"slabs.{index}" for index in range(slabs)):
        packed = norm(x, f"{slab}.norm1") @ weights[f"{slab}.attn.qkv.kernel"]
        query, key, value = jnp.unstack(packed.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x = x + mixed.reshape(x.shape) @ weights[f"{slab}.attn.out.kernel"]
        hidden = jax.nn.silu(norm(x, f"{slab}.norm2") @ weights[f"{slab}.mlp.up.kernel"])
        x = x + hidden @ weights[f"{slab}.mlp.down.kernel"]
    logits = norm(x, "norm") @ weights["head.kernel"]
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]))
