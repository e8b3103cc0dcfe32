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
    """Its tokens, and its coefficients.

    Attributes:
        kept: `a` and `b`.
        mixed: `c`.
        carried: The 2 x 2 matrix from `W_0` and `S_0` to the last `W` and `S`.
        written: Each `u_s`'s share in the last `W` and `S`.
    """

    q: Float[Tensor, "B C Dk"]
    k: Float[Tensor, "B C Dk"]
    v: Float[Tensor, "B C Dv"]
    lr: Float[Tensor, "B C"]
    kept: Float[Tensor, "B C 2"]
    mixed: Float[Tensor, "B C C"]
    carried: Float[Tensor, "B 2 2"]
    written: Float[Tensor, "B 2 C"]


def coefficients(
    momentum: Float[Tensor, "*n C"], decay: Float[Tensor, "*n C"], filled: Bool[Tensor, "*n C"]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last four fields of any number of chunks. An empty place changes neither `W` nor `S`."""
    in_momentum = _products(torch.where(filled, momentum, 1))
    in_weights = _products(1 - decay)
    # Column 0 stands for `S_0`, and the others for the `u_s`.
    summed = (in_weights[..., 1:] * filled[..., None, :]) @ in_momentum
    kept = torch.stack([in_weights[..., 0], summed[..., 0]], -1)
    carried = torch.stack([kept[..., -1, :], F.pad(in_momentum[..., -1, :1], (1, 0))], -2)
    return (
        kept,
        summed[..., 1:],
        carried,
        torch.stack([summed[..., -1, 1:], in_momentum[..., -1, 1:]], -2),
    )


def run_chunk(
    chunk: Chunk, pairs: list[Float[Tensor, "B 2 d_in d_out"]], start: Weights | None
) -> tuple[Float[Tensor, "B C Dv"], list[Tensor]]:
    """The reads, and each layer's next `W` and `S`, stacked. Gradients are taken at `start`, or else `W`."""
    rate = -2 * chunk.lr[..., None]
    inputs, updates = gradient_factors(
        chunk.k, start or [pair[:, 0] for pair in pairs], lambda out: rate * (out - chunk.v)
    )
    x, stepped = chunk.q, []
    for depth, (pair, keys, update) in enumerate(zip(pairs, inputs, updates, strict=True)):
        x = F.silu(x) if depth else x
        old = torch.bmm((chunk.kept[..., None] * x[:, :, None]).flatten(2), pair.flatten(1, 2))
        x = torch.baddbmm(old, torch.bmm(x, keys.mT) * chunk.mixed, update)
        remains = torch.bmm(chunk.carried, pair.flatten(2)).view_as(pair).flatten(1, 2)
        shares = (chunk.written.mT[..., None] * keys[:, :, None]).flatten(2)
        stepped.append(torch.baddbmm(remains, shares.mT, update).view_as(pair))
    return x, stepped


def _products(gates: Float[Tensor, "*n C"]) -> Float[Tensor, "*n C C+1"]:
    """At `[t, s]`, the product of the gates `s` to `t`: 1 for `s = t + 1`, and 0 beyond."""
    width = gates.shape[-1]
    inside = torch.ones(width, width + 1, dtype=torch.bool, device=gates.device).tril()
    return torch.where(inside, gates[..., None], 1).cumprod(-2).tril(1)
