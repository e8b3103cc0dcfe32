"""One chunk of the recurrence, as matrix products.

All of a chunk's gradients are taken at the same weights. So with the updates `u_s = -lr_s g_s`, the
recurrence unrolls from the chunk's first `W_0` and `S_0` to

    W_t    = a_t W_0    + b_t S_0        + sum over s of c_ts u_s
    W_last = last_a W_0 + last_b S_0     + sum over s of last_c_s u_s
    S_last =              momentum_b S_0 + sum over s of momentum_c_s u_s

where the coefficients are sums of products of gates. Each `u_s` is an outer product, so `x W_t` can
be computed without materializing `W_t`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl.memory._network import Factors, Weights, gradient_factors


class Chunk(NamedTuple):
    """A chunk's tokens and coefficients."""

    q: Float[Array, "B C Dk"]
    k: Float[Array, "B C Dk"]
    v: Float[Array, "B C Dv"]
    lr: Float[Array, "B C"]
    a: Float[Array, "B C 1"]
    b: Float[Array, "B C 1"]
    c: Float[Array, "B C C"]
    momentum_b: Float[Array, "B 1 1"]
    momentum_c: Float[Array, "B C"]

    @property
    def last_a(self) -> Float[Array, "B 1 1"]:
        return self.a[:, -1:]

    @property
    def last_b(self) -> Float[Array, "B 1 1"]:
        return self.b[:, -1:]

    @property
    def last_c(self) -> Float[Array, "B C"]:
        return self.c[:, -1]


class Layer(NamedTuple):
    """One layer of the memory during a chunk."""

    inputs: Float[Array, "B C d_in"]  # `u_s` is the outer product of row `s` of these two
    errors: Float[Array, "B C d_out"]
    weights: Float[Array, "B d_in d_out"]  # `W_0`
    momentum: Float[Array, "B d_in d_out"]  # `S_0`


def coefficients(
    momentum: Float[Array, "*n C"],
    decay: Float[Array, "*n C"],
    filled: Bool[Array, "*n C"],
    restarts: Bool[Array, "*n C"] | None,
) -> tuple[Float[Array, "*n C 2+C"], Float[Array, "*n 2+C"]]:
    """The coefficients of any number of chunks, from running the recurrence on basis vectors.

    Padding changes neither `W` nor `S`. A restart resets `W` to `W_0`, and `S` to 0.

    Returns:
        Those of each `W_t`, and those of `S_last`. The last axis stands for `W_0`, `S_0` and each `u_s`.
    """
    *chunks, width = filled.shape
    basis = jnp.broadcast_to(jnp.eye(2 + width, dtype=decay.dtype), (*chunks, 2 + width, 2 + width))
    basis = jnp.moveaxis(basis, -2, 0)

    def step(
        carry: tuple[Array, Array], token: tuple[Any, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        (w, s), (update, momentum, decay, filled, restart) = carry, token
        if restart is not None:
            w, s = jnp.where(restart, basis[0], w), jnp.where(restart, 0, s)
        s = jnp.where(filled, momentum * s + update, s)
        w = jnp.where(filled, (1 - decay) * w + s, w)
        return (w, s), w

    gates = jax.tree.map(
        lambda gate: jnp.moveaxis(gate, -1, 0)[..., None], (momentum, decay, filled, restarts)
    )
    (_, in_momentum), in_weights = jax.lax.scan(step, (basis[0], basis[1]), (basis[2:], *gates))
    return jnp.moveaxis(in_weights, 0, -2), in_momentum


def chunk_of(q: Array, k: Array, v: Array, lr: Array, coefs: tuple[Array, Array]) -> Chunk:
    """`coefs` is what `coefficients` returns, for one chunk."""
    in_weights, in_momentum = coefs
    a, b, c = jnp.split(in_weights, [1, 2], axis=-1)
    return Chunk(q, k, v, lr, a, b, c, in_momentum[:, 1, None, None], in_momentum[:, 2:])


def updates_of(chunk: Chunk, start: Weights) -> Factors:
    """The factors of each `u_s`, with the gradient taken at `start`."""
    return gradient_factors(chunk.k, start, lambda out: 2 * chunk.lr[..., None] * (chunk.v - out))


def damped(updates: Factors, chunk: Chunk, max_gradient: float | None) -> Factors:
    """Scales down each `u_s` whose gradient is too long."""
    if max_gradient is None:
        return updates

    def squares(x: Array) -> Array:
        return jnp.einsum("bsd,bsd->bs", x, x)

    length = sum(
        squares(x) * squares(e) for x, e in zip(updates.inputs, updates.errors, strict=True)
    )
    limit = max_gradient**2 * (1 + squares(chunk.v)) / 2 * chunk.lr**2
    excess = jnp.maximum(1, length / jnp.where(limit > 0, limit, 1))
    return Factors(updates.inputs, [error / excess[..., None] for error in updates.errors])


def layers_of(updates: Factors, weights: Weights, momentum: Weights) -> list[Layer]:
    fields = zip(updates.inputs, updates.errors, weights, momentum, strict=True)
    return [Layer(*layer) for layer in fields]


def read_layer(
    chunk: Chunk, layer: Layer, x: Float[Array, "B C d_in"]
) -> Float[Array, "B C d_out"]:
    """`x_t W_t` for each token."""
    carried = chunk.a * (x @ layer.weights) + chunk.b * (x @ layer.momentum)
    scores = chunk.c * jnp.einsum("bti,bsi->bts", x, layer.inputs)
    return carried + scores @ layer.errors


def write_layer(chunk: Chunk, layer: Layer) -> tuple[Array, Array]:
    """`W_last` and `S_last`."""
    inputs, errors, w, s = layer
    carried = chunk.last_a * w + chunk.last_b * s
    return (
        add_outer(carried, chunk.last_c, inputs, errors),
        add_outer(chunk.momentum_b * s, chunk.momentum_c, inputs, errors),
    )


def read_and_write_chunk(
    chunk: Chunk, layers: list[Layer]
) -> tuple[Float[Array, "B C Dv"], list[Array], list[Array]]:
    """`M(q_t; W_t)` for each token, and every layer's `W_last` and `S_last`."""
    x, written = chunk.q, []
    for depth, layer in enumerate(layers):
        x = read_layer(chunk, layer, jax.nn.silu(x) if depth else x)
        written.append(write_layer(chunk, layer))
    return x, [w for w, _ in written], [s for _, s in written]


def add_outer(
    total: Float[Array, "B d_in d_out"],
    scales: Float[Array, "B C"],
    left: Float[Array, "B C d_in"],
    right: Float[Array, "B C d_out"],
) -> Float[Array, "B d_in d_out"]:
    """`total` plus the sum over `s` of `scales_s * outer(left_s, right_s)`."""
    return total + jnp.einsum("bsi,bso->bio", scales[..., None] * left, right)
