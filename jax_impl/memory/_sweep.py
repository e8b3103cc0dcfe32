"""The chunks in turn, and a backward pass that keeps no more than their weights."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl.memory._chunk import Chunk, coefficients, run_chunk
from jax_impl.memory._network import Weights


class Steps(NamedTuple):
    """Each chunk's tokens and gates, and whether it is the first, and the one that a row ends in."""

    q: Float[Array, "chunks B C Dk"]
    k: Float[Array, "chunks B C Dk"]
    v: Float[Array, "chunks B C Dv"]
    lr: Float[Array, "chunks B C"]
    momentum: Float[Array, "chunks B C"]
    decay: Float[Array, "chunks B C"]
    filled: Bool[Array, "chunks B C"]
    restarts: Bool[Array, "chunks B C"] | None
    is_first: Bool[Array, "chunks 1"] | None  # None if chunk 0 is known to start at the weights
    is_last: Bool[Array, "chunks B"]


class Carry(NamedTuple):
    """`start` comes in as chunk 0's starting weights, and leaves as those of each row's last chunk."""

    weights: Weights
    momentum: Weights
    start: Weights


def sweep(
    steps: Steps, carry: Carry, initial: Weights, stride: int
) -> tuple[Float[Array, "chunks B C Dv"], Carry]:
    """Every `stride` chunks' weights are kept for the backward pass."""
    run_group = partial(_run_group, first=carry.start, initial=initial)
    if stride == 1:
        carry, reads = run_group(carry, steps)
        return reads, carry

    def run_unless_empty(carry: Carry, group: Steps) -> Any:
        def skip(carry: Carry, group: Steps) -> tuple[Carry, Array]:
            return carry, jnp.zeros_like(group.v)

        return jax.lax.cond(group.filled.any(), jax.checkpoint(run_group), skip, carry, group)

    groups = jax.tree.map(lambda x: x.reshape(-1, stride, *x.shape[1:]), steps)
    carry, reads = jax.lax.scan(run_unless_empty, carry, groups)
    return jax.lax.collapse(reads, 0, 2), carry


def select(rows: Bool[Array, "#B"], chosen: Weights, others: Weights) -> list[Array]:
    return [jnp.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]


def _run_group(
    carry: Carry, steps: Steps, *, first: Weights, initial: Weights
) -> tuple[Carry, Float[Array, "chunks B C Dv"]]:
    # Storing a chunk's activations costs more time than working them out again.
    @partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: Carry, step: tuple[Any, ...]) -> tuple[Carry, Array]:
        (weights, momentum, ended), (chunk, restarts, is_first, is_last) = carry, step
        if restarts is not None:
            weights = select(restarts[:, 0], initial, weights)
            momentum = select(restarts[:, 0], [jnp.zeros_like(x) for x in momentum], momentum)
        start = weights if is_first is None else select(is_first, first, weights)
        y, weights, momentum = run_chunk(chunk, weights, momentum, start)
        return Carry(weights, momentum, select(is_last, start, ended)), y

    shares = jax.checkpoint(coefficients)(steps.momentum, steps.decay, steps.filled, steps.restarts)
    chunks = Chunk(steps.q, steps.k, steps.v, steps.lr, *shares)
    return jax.lax.scan(advance, carry, (chunks, steps.restarts, steps.is_first, steps.is_last))
