"""One chunk of the recurrence, as matrix products.

All of a chunk's gradients are taken at the same weights, so with `u_s = -lr_s g_s` it unrolls to

    W_t = a_t W_0 + b_t S_0 + sum over s of c_ts u_s

and likewise for `S_t`, where the coefficients are sums of products of gates. Each `u_s` is an outer
product, so `x W_t` needs no `W_t`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl.memory._network import Weights, gradient_factors


class Chunk(NamedTuple):
    """Its tokens, and the coefficients of each `W_t`, of the last `W`, and of the last `S`."""

    q: Float[Tensor, "B C Dk"]
    k: Float[Tensor, "B C Dk"]
    v: Float[Tensor, "B C Dv"]
    rate: Float[Tensor, "B C 1"]  # -2 lr
    a: Float[Tensor, "B C 1"]
    b: Float[Tensor, "B C 1"]
    c: Float[Tensor, "B C C"]
    last_a: Float[Tensor, "B 1 1"]
    last_b: Float[Tensor, "B 1 1"]
    last_c: Float[Tensor, "B C 1"]
    momentum_b: Float[Tensor, "B 1 1"]
    momentum_c: Float[Tensor, "B C 1"]


def coefficients(
    momentum: Float[Tensor, "*n C"], decay: Float[Tensor, "*n C"], filled: Bool[Tensor, "*n C"]
) -> tuple[Tensor, ...]:
    """The coefficients of any number of chunks. An empty place changes neither `W` nor `S`."""
    in_momentum = _products(torch.where(filled, momentum, 1))
    in_weights = _products(1 - decay)
    # Column 0 stands for `S_0`, and the others for the `u_s`.
    summed = (in_weights[..., 1:] * filled[..., None, :]) @ in_momentum
    a, b, c = in_weights[..., :1], summed[..., :1], summed[..., 1:]
    last = (x[..., -1, :, None] for x in (a, b, c, in_momentum[..., :1], in_momentum[..., 1:]))
    return a, b, c, *last


def run_chunk(
    chunk: Chunk, weights: Weights, momentum: Weights, start: Weights
) -> tuple[Float[Tensor, "B C Dv"], list[Tensor], list[Tensor]]:
    """The reads, and the next `W` and `S`. Gradients are taken at `start`."""
    inputs, updates = gradient_factors(chunk.k, start, lambda out: chunk.rate * (out - chunk.v))
    next_weights: list[Tensor] = []
    x, next_momentum = chunk.q, []
    for w, s, keys, update in zip(weights, momentum, inputs, updates, strict=True):
        x = F.silu(x) if next_weights else x
        new = torch.bmm(torch.bmm(x, keys.mT) * chunk.c, update)
        if w.shape[1] < w.shape[2]:  # scale the narrower side
            x = new.baddbmm_(chunk.a * x, w).baddbmm_(chunk.b * x, s)
        else:
            x = new.addcmul_(chunk.a, torch.bmm(x, w)).addcmul_(chunk.b, torch.bmm(x, s))
        old = (chunk.last_a * w).addcmul_(chunk.last_b, s)
        next_weights.append(_add_outer_(old, chunk.last_c, keys, update))
        next_momentum.append(_add_outer_(chunk.momentum_b * s, chunk.momentum_c, keys, update))
    return x, next_weights, next_momentum


def _add_outer_(
    total: Float[Tensor, "B i o"],
    shares: Float[Tensor, "B C 1"],
    left: Float[Tensor, "B C i"],
    right: Float[Tensor, "B C o"],
) -> Float[Tensor, "B i o"]:
    if left.shape[2] < right.shape[2]:
        return total.baddbmm_((shares * left).mT, right)
    return total.baddbmm_(left.mT, shares * right)


def _products(gates: Float[Tensor, "*n C"]) -> Float[Tensor, "*n C C+1"]:
    """At `[t, s]`, the product of the gates `s` to `t`: 1 for `s = t + 1`, and 0 beyond."""
    width = gates.shape[-1]
    inside = torch.ones(width, width + 1, dtype=torch.bool, device=gates.device).tril()
    return torch.where(inside, gates[..., None], 1).cumprod(-2).tril(1)
