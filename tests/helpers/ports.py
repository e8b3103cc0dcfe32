"""A small GPT in torch, and a port with no name in common: scanned, rematerialised, with split QKV."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

WIDTH, HEADS, VOCABULARY = 8, 2, 11
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 5))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def randomised(module):
    for tensor in module.parameters():
        tensor.data.normal_(0, 0.4)
    return module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(x)))


class Gpt(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(9, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        randomised(self)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        return self.blocks(x) @ self.tokens.weight.T


def blank_params(depth=2):
    shapes = dict.fromkeys("abcd", (WIDTH, WIDTH)) | {"e": (WIDTH, 16), "f": (16, WIDTH)}
    shapes |= {name + "0": shape[1:] for name, shape in shapes.items()}
    shapes |= {"g": (WIDTH,), "h": (WIDTH,)}
    stack = {name: np.zeros((depth, *shape), np.float32) for name, shape in shapes.items()}
    return {"s": stack, "t": np.zeros((VOCABULARY, WIDTH), "f4"), "u": np.zeros((9, WIDTH), "f4")}


@jax.custom_vjp
def doubled_in_backward(x):
    return x


doubled_in_backward.defvjp(lambda x: (x, None), lambda _, grad: (2 * grad,))  # custom_vjp


def port(fault=None):
    """Return the port with one fault. Each faulty line ends in a comment with the fault's name."""

    @jax.remat
    def layer(x, p):
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred**2).mean(-1, keepdims=True)
        variance = jax.lax.stop_gradient(variance) if fault == "cut" else variance  # cut
        h = centred * jax.lax.rsqrt(variance + (1e-6 if fault == "eps" else 1e-5))  # eps
        h = h * p["g"] + p["h"]
        v, k, q = ((h @ p[n] + p[n + "0"]).reshape(len(x), HEADS, -1) for n in "cba")
        scores = jnp.einsum("qhd,khd->hqk", q, k)
        scores = scores / (WIDTH if fault == "scale" else WIDTH // HEADS) ** 0.5  # scale
        causal_mask = jnp.tri(len(x), k=1 if fault == "mask" else 0, dtype=bool)  # mask
        weights = jax.nn.softmax(jnp.where(causal_mask, scores, -1e30))
        mixed = jnp.einsum("hqk,khd->qhd", weights, v)
        mixed = (mixed.swapaxes(1, 2) if fault == "heads" else mixed).reshape(x.shape)  # heads
        x = x + mixed @ p["d"] + p["d0"]
        h = x @ p["e"] + p["e0"]
        h = jax.nn.gelu(h, approximate=fault == "gelu")  # gelu
        h = doubled_in_backward(h) if fault == "custom_vjp" else h
        return x + h @ p["f"] + p["f0"], None

    @jax.jit
    def apply(params, ids):
        def forward(ids):
            x = params["t"][ids] + params["u"][: len(ids)]
            return jax.lax.scan(layer, x, params["s"])[0] @ params["t"].T

        return jax.vmap(forward)(ids)

    return apply
