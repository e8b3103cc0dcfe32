"""GPT-2 in plain JAX, with none of the original's names: scanned, rematerialised, with split QKV."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def blank_params(config: Any) -> dict[str, Any]:
    width, depth = config.n_embd, config.n_layer

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.float32)

    sizes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return {
        "tables": [zeros(config.vocab_size, width), zeros(config.n_positions, width)],
        "stack": {
            "dense": [(zeros(depth, *size), zeros(depth, size[1])) for size in sizes],
            "norms": [(zeros(depth, width), zeros(depth, width)) for _ in range(2)],
        },
        "last": (zeros(width), zeros(width)),
    }


def _norm(x: Float[Array, "T D"], scale: Array, bias: Array) -> Float[Array, "T D"]:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centred**2, -1, keepdims=True)
    normalized = centred * jax.lax.rsqrt(variance + 1e-5)
    return normalized * scale + bias


def _dense(x: Float[Array, "T I"], kernel: Array, bias: Array) -> Float[Array, "T O"]:
    return x @ kernel + bias


def _attend(x: Float[Array, "T D"], dense: Any, heads: int) -> Float[Array, "T D"]:
    q, k, v = (_dense(x, *layer).reshape(len(x), heads, -1) for layer in dense[:3])
    scores = jnp.einsum("qhd,khd->hqk", q, k)
    scores = scores / q.shape[-1] ** 0.5
    causal_mask = jnp.tri(len(x), dtype=bool)
    scores = jnp.where(causal_mask, scores, -1e30)
    weights = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("hqk,khd->qhd", weights, v)
    return _dense(mixed.reshape(x.shape), *dense[3])


def _block(heads: int, x: Float[Array, "T D"], layer: Any) -> tuple[Float[Array, "T D"], None]:
    dense, norms = layer["dense"], layer["norms"]
    x = x + _attend(_norm(x, *norms[0]), dense, heads)
    hidden = _dense(_norm(x, *norms[1]), *dense[4])
    hidden = jax.nn.gelu(hidden, approximate=True)
    return x + _dense(hidden, *dense[5]), None


@partial(jax.jit, static_argnums=0)
def logits(heads: int, params: Any, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
    token_table, position_table = params["tables"]

    def forward(tokens: Int[Array, " T"]) -> Float[Array, "T V"]:
        x = token_table[tokens] + position_table[: len(tokens)]
        x, _ = jax.lax.scan(jax.remat(partial(_block, heads)), x, params["stack"])
        return jnp.matmul(_norm(x, *params["last"]), token_table.T)

    return jax.vmap(forward)(tokens)
