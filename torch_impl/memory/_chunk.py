"""One chunk of the recurrence, as matrix products.

All of a chunk's gradients are taken at the same weights. So with the updates `u_s = -lr_s g_s`, the
recurrence unrolls from the chunk's first `W_0` and `S_0` to

    W_t    = a_t W_0    + b_t S_0        + sum over s of c_ts u_s
    W_last = last_a W_0 + last_b S_0     + sum over s of last_c_s u_s
    S_last =              momentum_b S_0 + sum over s of momentum_c_s u_s

where the coefficients are sums of products of gates. Each `u_s` is an outer product, so `x W_t` can
be computed without materializing `W_t`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl.memory._network import Factors, Weights, gradient_factors


class Chunk(NamedTuple):
    """A chunk's tokens and coefficients."""

    q: Float[Tensor, "B C Dk"]
    k: Float[Tensor, "B C Dk"]
    v: Float[Tensor, "B C Dv"]
    error_scale: Float[Tensor, "B C 1"]  # -2 lr
    a: Float[Tensor, "B C 1"]
    b: Float[Tensor, "B C 1"]
    c: Float[Tensor, "B C C"]
    last_a: Float[Tensor, "B 1 1"]
    last_b: Float[Tensor, "B 1 1"]
    last_c: Float[Tensor, "B C 1"]
    momentum_b: Float[Tensor, "B 1 1"]
    momentum_c: Float[Tensor, "B C 1"]


class Layer(NamedTuple):
    """One layer of the memory during a chunk."""

    inputs: Float[Tensor, "B C d_in"]  # `u_s` is the outer product of row `s` of these two
    errors: Float[Tensor, "B C d_out"]
    weights: Float[Tensor, "B d_in d_out"]  # `W_0`
    momentum: Float[Tensor, "B d_in d_out"]  # `S_0`


def coefficients(
    momentum: Float[Tensor, "*n C"],
    decay: Float[Tensor, "*n C"],
    filled: Bool[Tensor, "*n C"],
    restarts: Bool[Tensor, "*n C"] | None,
) -> tuple[Tensor, ...]:
    """The coefficients of any number of chunks, from cumulative products of the gates.

    Padding changes neither `W` nor `S`. A restart resets `W` to `W_0`, and `S` to 0.

    Returns:
        The fields of `Chunk` from `a` on.
    """
    momentum_products = _products(torch.where(filled, momentum, 1))
    decay_products = _products(1 - decay)
    # Column 0 stands for `S_0`, and the others for the `u_s`.
    in_weights = (decay_products[..., 1:] * filled[..., None, :]) @ momentum_products
    a, in_momentum = decay_products[..., :1], momentum_products[..., -1:, :]
    if restarts is not None:
        offsets = torch.arange(restarts.shape[-1], device=restarts.device)
        a = decay_products.gather(-1, (offsets * restarts).cummax(-1).values[..., None])
        document = restarts.cumsum(-1)
        same_document = document[..., None] == F.pad(document, (1, 0))[..., None, :]
        in_weights = in_weights * same_document
        in_momentum = in_momentum * same_document[..., -1:, :]
    # These are copied because a view would keep all of the products alive.
    a, in_momentum = a.clone(), in_momentum.clone()
    b, c = in_weights[..., :1], in_weights[..., 1:]
    every_row = a, b, c, in_momentum[..., :1], in_momentum[..., 1:]
    return a, b, c, *(x[..., -1, :, None] for x in every_row)


def chunk_of(q: Tensor, k: Tensor, v: Tensor, lr: Tensor, coefs: tuple[Tensor, ...]) -> Chunk:
    """`coefs` is what `coefficients` returns."""
    return Chunk(q, k, v, -2 * lr[..., None], *coefs)


def updates_of(chunk: Chunk, start: Weights) -> Factors:
    """The factors of each `u_s`, with the gradient taken at `start`."""
    return gradient_factors(chunk.k, start, lambda out: chunk.error_scale * (out - chunk.v))


class Damping(NamedTuple):
    """Scales down each `u_s` whose gradient is too long. Given `flags`, it only appends which those are."""

    max_gradient: float | None
    flags: list[Bool[Tensor, "B C 1"]] | None = None

    def __call__(self, updates: Factors, chunk: Chunk) -> Factors:
        if self.max_gradient is None:
            return updates
        pairs = zip(updates.inputs, updates.errors, strict=True)
        squares = sum(_squares(inputs) * _squares(errors) for inputs, errors in pairs)
        limit = chunk.error_scale.square() * (1 + _squares(chunk.v)) * (self.max_gradient**2 / 8)
        is_long = limit < squares
        if self.flags is not None:
            self.flags.append(is_long)
            return updates
        scale = torch.where(is_long, limit / torch.where(is_long, squares, 1), 1)
        errors = [scale * error for error in updates.errors]
        return Factors(updates.inputs, errors, updates.output, updates.activations)


def layers_of(updates: Factors, weights: Weights, momentum: Weights) -> list[Layer]:
    fields = zip(updates.inputs, updates.errors, weights, momentum, strict=True)
    return [Layer(*layer) for layer in fields]


def read_layer(
    chunk: Chunk,
    layer: Layer,
    x: Float[Tensor, "B C d_in"],
    scores: Float[Tensor, "B C C"] | None = None,
) -> Float[Tensor, "B C d_out"]:
    """`x_t W_t` for each token. The backward pass gives `scores`, which it has computed already."""
    w, s = layer.weights, layer.momentum
    if scores is None:
        scores = torch.bmm(x, layer.inputs.mT) * chunk.c
    y = torch.bmm(scores, layer.errors)
    if w.shape[1] < w.shape[2]:  # scale whichever of the input and the output is smaller
        return y.baddbmm_(chunk.a * x, w).baddbmm_(chunk.b * x, s)
    return y.addcmul_(chunk.a, torch.bmm(x, w)).addcmul_(chunk.b, torch.bmm(x, s))


def write_layer(chunk: Chunk, layer: Layer) -> tuple[Tensor, Tensor]:
    """`W_last` and `S_last`."""
    inputs, errors, w, s = layer
    carried = (chunk.last_a * w).addcmul_(chunk.last_b, s)
    return (
        add_outer_(carried, chunk.last_c, inputs, errors),
        add_outer_(chunk.momentum_b * s, chunk.momentum_c, inputs, errors),
    )


def read_chunk(chunk: Chunk, layers: list[Layer]) -> Float[Tensor, "B C Dv"]:
    """`M(q_t; W_t)` for each token. It is separate from the write, so that reads can be batched."""
    x = chunk.q
    for depth, layer in enumerate(layers):
        x = read_layer(chunk, layer, F.silu(x) if depth else x)
    return x


def write_chunk(chunk: Chunk, layers: list[Layer]) -> tuple[list[Tensor], list[Tensor]]:
    """Every layer's `W_last` and `S_last`."""
    written = [write_layer(chunk, layer) for layer in layers]
    return [w for w, _ in written], [s for _, s in written]


def add_outer_(
    total: Float[Tensor, "B d_in d_out"],
    scales: Float[Tensor, "B C 1"],
    left: Float[Tensor, "B C d_in"],
    right: Float[Tensor, "B C d_out"],
) -> Float[Tensor, "B d_in d_out"]:
    """Adds the sum over `s` of `scales_s * outer(left_s, right_s)` to `total`, in place."""
    if left.shape[2] < right.shape[2]:
        return total.baddbmm_((scales * left).mT, right)
    return total.baddbmm_(left.mT, scales * right)


def _squares(x: Float[Tensor, "B C D"]) -> Float[Tensor, "B C 1"]:
    squares: Tensor = torch.linalg.vecdot(x, x)
    return squares[..., None]


def _products(gates: Float[Tensor, "*n C"]) -> Float[Tensor, "*n C C+1"]:
    """At `[t, s]`, the product of the gates `s` to `t`: 1 for `s = t + 1`, and 0 beyond."""
    width = gates.shape[-1]
    lower = torch.ones(width, width + 1, dtype=torch.bool, device=gates.device).tril()
    return torch.where(lower, gates[..., None], 1).cumprod(-2).tril(1)
