"""The loop over the chunks. For the backward pass it saves their weights, not their activations."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_impl.memory._chunk import (
    chunk_of,
    coefficients,
    damped,
    layers_of,
    read_and_write_chunk,
    updates_of,
)
from jax_impl.memory._network import Weights


class Plan(NamedTuple):
    """What the sweep does at which chunk.

    Attributes:
        is_first: Whether it is chunk 0. `None` if every row is known to begin at a chunk boundary.
        is_last: Whether a row ends in it.
        stride: The weights of every `stride`-th chunk are saved for the backward pass.
        max_gradient: As in `memory_scan`.
    """

    is_first: Bool[Array, "chunks 1"] | None
    is_last: Bool[Array, "chunks B"]
    stride: int
    max_gradient: float | None


class Tokens(NamedTuple):
    """The tokens and their gates, packed into chunks."""

    q: Float[Array, "chunks B C Dk"]
    k: Float[Array, "chunks B C Dk"]
    v: Float[Array, "chunks B C Dv"]
    lr: Float[Array, "chunks B C"]
    momentum: Float[Array, "chunks B C"]
    decay: Float[Array, "chunks B C"]
    filled: Bool[Array, "chunks B C"]  # false for padding
    restarts: Bool[Array, "chunks B C"] | None  # true where a document begins


class Carry(NamedTuple):
    """The memory between two chunks.

    Attributes:
        weights: `W`.
        momentum: `S`.
        start: Before the sweep, the weights that chunk 0 takes its gradients at. After it, those that
            each row's last chunk took them at.
    """

    weights: Weights
    momentum: Weights
    start: Weights


def sweep(
    plan: Plan, tokens: Tokens, carry: Carry, initial: Weights
) -> tuple[Float[Array, "chunks B C Dv"], Carry]:
    """Runs every chunk, and returns the reads and the last carry."""
    first_start = carry.start
    if plan.stride == 1:
        carry, reads = _run_group(plan, tokens, carry, initial, first_start)
        return reads, carry

    @jax.checkpoint
    def run(carry: Carry, tokens: Tokens, is_first: Array | None, is_last: Array) -> Any:
        return _run_group(
            plan._replace(is_first=is_first, is_last=is_last), tokens, carry, initial, first_start
        )

    def skip(carry: Carry, tokens: Tokens, *_: Any) -> tuple[Carry, Array]:
        return carry, jnp.zeros_like(tokens.v)

    def run_unless_empty(carry: Carry, group: tuple[Tokens, Array | None, Array]) -> Any:
        tokens, *flags = group
        return jax.lax.cond(tokens.filled.any(), run, skip, carry, tokens, *flags)

    groups = jax.tree.map(
        lambda x: x.reshape(-1, plan.stride, *x.shape[1:]), (tokens, plan.is_first, plan.is_last)
    )
    carry, reads = jax.lax.scan(run_unless_empty, carry, groups)
    return jax.lax.collapse(reads, 0, 2), carry


def select(rows: Bool[Array, "#B"], chosen: Weights, others: Weights) -> list[Array]:
    """`chosen` in the given rows, and `others` elsewhere."""
    return [jnp.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]


def _run_group(
    plan: Plan, tokens: Tokens, carry: Carry, initial: Weights, first_start: Weights
) -> tuple[Carry, Float[Array, "chunks B C Dv"]]:
    """`first_start` holds the weights that chunk 0 takes its gradients at."""

    # Saving a chunk's activations costs more time than recomputing them.
    @partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Carry, inputs: tuple[Any, ...]) -> tuple[Carry, Array]:
        fields, restarts, is_first, is_last = inputs
        weights, momentum = _reset(restarts, carry.weights, carry.momentum, initial)
        start = weights if is_first is None else select(is_first, first_start, weights)
        chunk = chunk_of(*fields)
        layers = layers_of(
            damped(updates_of(chunk, start), chunk, plan.max_gradient), weights, momentum
        )
        reads, weights, momentum = read_and_write_chunk(chunk, layers)
        return Carry(weights, momentum, select(is_last, start, carry.start)), reads

    q, k, v, lr, momentum, decay, filled, restarts = tokens
    coefs = jax.checkpoint(coefficients)(momentum, decay, filled, restarts)
    return jax.lax.scan(step, carry, ((q, k, v, lr, coefs), restarts, plan.is_first, plan.is_last))


def _reset(
    restarts: Bool[Array, "B C"] | None, weights: Weights, momentum: Weights, initial: Weights
) -> tuple[Weights, Weights]:
    """Resets the rows whose chunk begins a document, even if they hold NaN."""
    if restarts is None:
        return weights, momentum
    return (
        select(restarts[:, 0], initial, weights),
        select(restarts[:, 0], [jnp.zeros_like(x) for x in momentum], momentum),
    )
