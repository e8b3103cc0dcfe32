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

from torch_impl.memory._network import Factors, Weights, gradient_factors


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
    momentum: Float[Tensor, "*n C"],
    decay: Float[Tensor, "*n C"],
    filled: Bool[Tensor, "*n C"],
    restarts: Bool[Tensor, "*n C"] | None,
) -> tuple[Tensor, ...]:
    """The coefficients of any number of chunks.

    An empty place changes neither `W` nor `S`. A restart takes `W` back to `W_0`, and `S` to 0.
    """
    in_momentum = _products(torch.where(filled, momentum, 1))
    in_weights = _products(1 - decay)
    # Column 0 stands for `S_0`, and the others for the `u_s`.
    summed = (in_weights[..., 1:] * filled[..., None, :]) @ in_momentum
    a, moving = in_weights[..., :1], in_momentum[..., -1:, :]
    if restarts is not None:
        places = torch.arange(restarts.shape[-1], device=restarts.device)
        a = in_weights.gather(-1, (places * restarts).cummax(-1).values[..., None])
        document = restarts.cumsum(-1)
        is_own = document[..., None] == F.pad(document, (1, 0))[..., None, :]
        summed, moving = summed * is_own, moving * is_own[..., -1:, :]
    # Copies, since a view would keep all of the products alive.
    a, moving = a.clone(), moving.clone()
    b, c = summed[..., :1], summed[..., 1:]
    return a, b, c, *(x[..., -1, :, None] for x in (a, b, c, moving[..., :1], moving[..., 1:]))


def updates_of(chunk: Chunk, start: Weights) -> Factors:
    """The factors of each `u_s`, at the weights that the chunk starts from."""
    return gradient_factors(chunk.k, start, lambda out: chunk.rate * (out - chunk.v))


def read_layer(
    chunk: Chunk,
    x: Float[Tensor, "B C i"],
    shares: Float[Tensor, "B C C"],
    errors: Float[Tensor, "B C o"],
    w: Float[Tensor, "B i o"],
    s: Float[Tensor, "B i o"],
) -> Float[Tensor, "B C o"]:
    """`x_t W_t`, where `shares` is `c` times the products of `x` and the updates' inputs."""
    new = torch.bmm(shares, errors)
    if w.shape[1] < w.shape[2]:  # scale the narrower side
        return new.baddbmm_(chunk.a * x, w).baddbmm_(chunk.b * x, s)
    return new.addcmul_(chunk.a, torch.bmm(x, w)).addcmul_(chunk.b, torch.bmm(x, s))


def read_chunk(
    chunk: Chunk, updates: Factors, weights: Weights, momentum: Weights
) -> Float[Tensor, "B C Dv"]:
    x = chunk.q
    layers = zip(updates.inputs, updates.errors, weights, momentum, strict=True)
    for depth, (keys, *others) in enumerate(layers):
        x = F.silu(x) if depth else x
        x = read_layer(chunk, x, torch.bmm(x, keys.mT) * chunk.c, *others)
    return x


def write_chunk(
    chunk: Chunk, updates: Factors, weights: Weights, momentum: Weights
) -> tuple[list[Tensor], list[Tensor]]:
    """The next `W` and `S`."""
    next_weights, next_momentum = [], []
    for keys, errors, w, s in zip(updates.inputs, updates.errors, weights, momentum, strict=True):
        old = (chunk.last_a * w).addcmul_(chunk.last_b, s)
        next_weights.append(add_outer_(old, chunk.last_c, keys, errors))
        next_momentum.append(add_outer_(chunk.momentum_b * s, chunk.momentum_c, keys, errors))
    return next_weights, next_momentum


def add_outer_(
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
