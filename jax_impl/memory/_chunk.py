"""One chunk of the recurrence, as matrix products.

All of a chunk's gradients are taken at the same weights, so with `u_s = -lr_s g_s` it unrolls to

    W_t = a_t W_0 + b_t S_0 + sum over s of c_ts u_s

and likewise for `S_t`, where the coefficients are sums of products of gates. Each `u_s` is an outer
product, so `x W_t` needs no `W_t`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl.memory._network import Weights, gradient_factors


class Chunk(NamedTuple):
    """Its tokens, and its coefficients. Their last axis stands for `W_0`, `S_0`, and each `u_s`.

    Attributes:
        in_weights: Those of each `W_t`.
        in_momentum: Those of the last `S`.
    """

    q: Float[Array, "B C Dk"]
    k: Float[Array, "B C Dk"]
    v: Float[Array, "B C Dv"]
    lr: Float[Array, "B C"]
    in_weights: Float[Array, "B C 2+C"]
    in_momentum: Float[Array, "B 2+C"]


def coefficients(
    momentum: Float[Array, "*n C"],
    decay: Float[Array, "*n C"],
    filled: Bool[Array, "*n C"],
    restarts: Bool[Array, "*n C"] | None,
) -> tuple[Float[Array, "*n C 2+C"], Float[Array, "*n 2+C"]]:
    """Runs the recurrence on the coefficients, for all chunks at once.

    An empty place changes nothing. A restart takes `W` back to `W_0`, and `S` to 0.
    """
    *chunks, width = filled.shape
    basis = jnp.broadcast_to(jnp.eye(2 + width, dtype=decay.dtype), (*chunks, 2 + width, 2 + width))
    basis = jnp.moveaxis(basis, -2, 0)

    def token(
        before: tuple[Array, Array], now: tuple[Any, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        update, eta, alpha, real, again = now
        if again is not None:
            before = jnp.where(again, basis[0], before[0]), jnp.where(again, 0, before[1])
        moving = jnp.where(real, eta * before[1] + update, before[1])
        weights = jnp.where(real, (1 - alpha) * before[0] + moving, before[0])
        return (weights, moving), weights

    gates = jax.tree.map(
        lambda gate: jnp.moveaxis(gate, -1, 0)[..., None], (momentum, decay, filled, restarts)
    )
    (_, last), each = jax.lax.scan(token, (basis[0], basis[1]), (basis[2:], *gates))
    return jnp.moveaxis(each, 0, -2), last


def run_chunk(
    chunk: Chunk, weights: Weights, momentum: Weights, start: Weights
) -> tuple[Float[Array, "B C Dv"], list[Array], list[Array]]:
    """The reads, and the next `W` and `S`. Gradients are taken at `start`."""
    inputs, updates = gradient_factors(
        chunk.k, start, lambda out: 2 * chunk.lr[..., None] * (chunk.v - out)
    )
    a, b, c = jnp.split(chunk.in_weights, [1, 2], axis=-1)
    last_b, last_c = chunk.in_momentum[:, 1, None, None], chunk.in_momentum[:, 2:]
    x, next_weights, next_momentum = chunk.q, [], []
    for depth, (w, s, keys, update) in enumerate(
        zip(weights, momentum, inputs, updates, strict=True)
    ):
        x = jax.nn.silu(x) if depth else x
        x = a * (x @ w) + b * (x @ s) + (c * jnp.einsum("bti,bsi->bts", x, keys)) @ update
        next_weights.append(a[:, -1:] * w + b[:, -1:] * s + _outer_sum(c[:, -1], keys, update))
        next_momentum.append(last_b * s + _outer_sum(last_c, keys, update))
    return x, next_weights, next_momentum


def _outer_sum(
    shares: Float[Array, "B C"], left: Float[Array, "B C i"], right: Float[Array, "B C o"]
) -> Float[Array, "B i o"]:
    return jnp.einsum("bsi,bso->bio", shares[..., None] * left, right)
