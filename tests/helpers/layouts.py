"""A small decoder, and ports of it that hold their weights in random layouts and may have faults."""

import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

WIDTH, HEADS, HIDDEN, EXPERTS, WORDS = 12, 3, 10, 4, 17
TOKENS = np.array([[3, 14, 15, 9, 2, 6, 5], [1, 8, 7, 11, 4, 16, 0]])

# Each fault is in one half of a layer, and its comment below marks the lines that may show it.
FAULTS = {
    "attention": ("epsilon", "scale", "mask", "merge", "no bias"),
    "mlp": ("activation", "no gate", "half"),
}


class Layer(nn.Module):
    def __init__(self, is_fused, has_experts):
        super().__init__()
        self.is_fused, self.has_experts = is_fused, has_experts
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        sizes = [3 * WIDTH] if is_fused else [WIDTH] * 3
        self.inward = nn.ModuleList(nn.Linear(WIDTH, size) for size in sizes)
        self.outward = nn.Linear(WIDTH, WIDTH)
        stack = (EXPERTS,) * has_experts
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False) if has_experts else None
        self.wide = nn.Parameter(torch.randn(*stack, 2 * HIDDEN, WIDTH) / 4)
        self.narrow = nn.Parameter(torch.randn(*stack, WIDTH, HIDDEN) / 4)

    def forward(self, x):
        h = self.first(x)
        parts = self.inward[0](h).chunk(3, -1) if self.is_fused else [f(h) for f in self.inward]
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.outward(attended.transpose(1, 2).flatten(2))
        h = self.second(x)
        if not self.has_experts:
            return x + gated(h, self.wide, self.narrow)
        h = h.flatten(0, 1)
        y, (shares, chosen) = torch.zeros_like(h), self.router(h).softmax(-1).topk(2)
        for expert in range(EXPERTS):
            rows, slots = torch.where(chosen == expert)
            result = gated(h[rows], self.wide[expert], self.narrow[expert])
            y = y.index_add(0, rows, result * shares[rows, slots, None])
        return x + y.view_as(x)


def gated(x, wide, narrow):
    gate, up = (x @ wide.T).chunk(2, -1)
    return (nn.functional.silu(gate) * up) @ narrow.T


class Decoder(nn.Module):
    def __init__(self, depth, is_fused=True, has_experts=False):
        super().__init__()
        self.table, self.last = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.layers = nn.Sequential(*(Layer(is_fused, has_experts) for _ in range(depth)))

    def forward(self, tokens):
        return self.last(self.layers(self.table(tokens)))


class Layout(NamedTuple):
    is_stacked: bool
    qkv: str  # "split", "fused" or "by head"
    has_head_axis: bool
    is_transposed: bool
    splits_gate: bool
    splits_experts: bool

    @classmethod
    def drawn(cls, rng, original):
        """A fused QKV is taken apart by head only if its shape says so."""
        flags = (rng.random(5) < 0.5).tolist()
        layout = cls(flags[0], str(rng.choice(["split", "fused", "by head"])), *flags[1:])
        needs_axis = layout.qkv == "by head" and original.layers[0].is_fused
        return layout._replace(has_head_axis=layout.has_head_axis or needs_axis)


def drawn_faults(rng, depth, count):
    """Different faults, in different blocks."""
    blocks = list(itertools.product(range(depth), FAULTS))
    while True:
        chosen = sorted(blocks[at] for at in rng.permutation(len(blocks))[:count])
        faults = {(layer, str(rng.choice(FAULTS[half]))) for layer, half in chosen}
        if len({name for _, name in faults}) == count:
            return sorted(faults)


def port_of(original, layout, faults=(), seed=0):
    """`(apply, params)`, with the arrays in a shuffled list. `faults` are pairs of a layer and a name."""
    depth, has_experts = len(original.layers), original.layers[0].has_experts
    leaves, structure = jax.tree.flatten(
        _shapes(layout, depth, has_experts), lambda x: isinstance(x, tuple)
    )
    order = np.random.default_rng(seed).permutation(len(leaves))

    def apply(arrays, tokens):
        p = jax.tree.unflatten(structure, [arrays[at] for at in np.argsort(order)])
        x = p["table"][tokens]
        for at in range(depth):
            layers = p["layers"]
            own = jax.tree.map(operator.itemgetter(at), layers) if layout.is_stacked else layers[at]
            here = {name for layer, name in faults if layer == at}
            x = x + _attention(own, x, layout, here)
            x = x + _mlp(own, x, layout, here)
        return _dense(x, p["last"], layout)

    return apply, [np.zeros(leaves[at], np.float32) for at in order]


def _shapes(layout, depth, has_experts):
    def matrix(inputs, outputs, *stack):
        return (*stack, outputs, inputs) if layout.is_transposed else (*stack, inputs, outputs)

    count, size = (3, WIDTH) if layout.qkv == "split" else (1, 3 * WIDTH)
    has_axis = layout.has_head_axis and layout.qkv != "fused"
    layer = dict.fromkeys(("gain", "shift", "scale", "bias"), (WIDTH,))
    layer["inward"] = [(WIDTH, HEADS, size // HEADS) if has_axis else matrix(WIDTH, size)] * count
    layer["offsets"] = [(HEADS, size // HEADS) if has_axis else (size,)] * count
    layer["outward"] = (HEADS, WIDTH // HEADS, WIDTH) if has_axis else matrix(WIDTH, WIDTH)
    stack = (EXPERTS,) * (has_experts and not layout.splits_experts)
    wide = [matrix(WIDTH, HIDDEN, *stack)] * 2
    mlp = wide if layout.splits_gate else [matrix(WIDTH, 2 * HIDDEN, *stack)]
    layer["mlps"] = [[*mlp, matrix(HIDDEN, WIDTH, *stack)]] * (
        EXPERTS if has_experts and not stack else 1
    )
    layer |= {"router": matrix(WIDTH, EXPERTS)} if has_experts else {}
    stacked = jax.tree.map(lambda x: (depth, *x), layer, is_leaf=lambda x: isinstance(x, tuple))
    layers = stacked if layout.is_stacked else [layer] * depth
    return {"table": (WORDS, WIDTH), "layers": layers, "last": matrix(WIDTH, WORDS)}


def _dense(x, w, layout):
    return x @ (w.mT if layout.is_transposed else w)


def _attention(p, x, layout, faults):
    centred = x - x.mean(-1, keepdims=True)
    small = 1e-3 if "epsilon" in faults else 1e-5
    variance = (centred**2).mean(-1, keepdims=True) + small  # epsilon
    h = centred * jax.lax.rsqrt(variance) * p["gain"] + p["shift"]
    parts = [
        (jnp.einsum("btd,dhk->bthk", h, w) if w.ndim == 3 else _dense(h, w, layout)) + b
        for w, b in zip(p["inward"], p["offsets"], strict=True)
    ]
    if layout.qkv == "by head":
        parts = jnp.split(parts[0].reshape(*x.shape[:2], HEADS, -1), 3, -1)
    elif layout.qkv == "fused":
        parts = jnp.split(parts[0], 3, -1)
    q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in parts)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / (3 if "scale" in faults else 2)  # scale
    steps = jnp.arange(x.shape[1])
    is_seen = steps <= steps[:, None] + ("mask" in faults)  # mask
    weights = jax.nn.softmax(jnp.where(is_seen, scores, -1e30))
    attended = jnp.einsum("bhqk,bkhd->bhqd", weights, v)
    merged = (attended if "merge" in faults else attended.swapaxes(1, 2)).reshape(x.shape)  # merge
    w = p["outward"]
    y = merged @ w.reshape(WIDTH, WIDTH) if w.ndim == 3 else _dense(merged, w, layout)  # no bias
    return y if "no bias" in faults else y + p["bias"]  # no bias


def _mlp(p, x, layout, faults):
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * p["scale"]

    def expert(*weights):
        inputs = h[:, None] if weights[0].ndim == 3 else h
        wide = [_dense(inputs, w, layout) for w in weights[:-1]]
        gate, up = wide if layout.splits_gate else jnp.split(wide[0], 2, -1)
        opened = jax.nn.gelu(gate) if "activation" in faults else jax.nn.silu(gate)  # activation
        hidden = opened + up if "no gate" in faults else opened * up  # no gate
        return _dense(hidden, weights[-1], layout)

    results = [expert(*weights) for weights in p["mlps"]]
    y = results[0]
    if "router" in p:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(_dense(h, p["router"], layout)), 2)
        mix = (jax.nn.one_hot(chosen, EXPERTS) * shares[..., None]).sum(-2)
        y = jnp.einsum("betd,bte->btd", jnp.stack(results, 1) if layout.splits_experts else y, mix)
    return y / 2 if "half" in faults else y  # half
