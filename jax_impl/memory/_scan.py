"""The recurrence over a whole sequence."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jax_impl._dtypes import wide_dtype
from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._chunk import Chunk, coefficients, run_chunk
from jax_impl.memory._network import Weights, read
from jax_impl.memory._packing import Packing
from twinspec.memory import CHUNK_SIZE, MemoryState, check_read, check_scan, chunk_size_error

Gate = Float[Array, "B T"] | float


def memory_scan(
    q: Float[Array, "B T Dk"],
    k: Float[Array, "B T Dk"],
    v: Float[Array, "B T Dv"],
    state: MemoryState[Array],
    *,
    lr: Gate,
    momentum: Gate,
    decay: Gate,
    chunk_size: int = CHUNK_SIZE,
    mask: Shaped[Array, "B T"] | None = None,
    recompute: bool = False,
) -> tuple[Float[Array, "B T Dv"], MemoryState[Array]]:
    """Write each key and value into the memory, and read each query (Behrouz et al., 2025).

        g_t = gradient in W of sum((M(k_t; W) - v_t)^2), at the weights at the start of t's chunk
        S_t = momentum_t * S_(t-1) - lr_t * g_t
        W_t = (1 - decay_t) * W_(t-1) + S_t
        y_t = M(q_t; W_t)

    The arguments are those of `torch_impl.memory.memory_scan`. `chunk_size` and `recompute` are static.
    Under `jit`, a row that is in the middle of a chunk of another size gives NaN.

    Example:
        >>> from jax_impl.memory import init_state
        >>> key, value = jnp.array([[[1.0, 0.0]]]), jnp.array([[[3.0]]])
        >>> state = init_state([jnp.zeros((1, 2, 1))])
        >>> y, state = memory_scan(key, key, value, state, lr=0.5, momentum=0.0, decay=0.0)
        >>> y.item(), memory_read(key, state).item()
        (3.0, 3.0)
    """
    check_scan(q, k, v, state, {"lr": lr, "momentum": momentum, "decay": decay}, mask, chunk_size)
    if 0 in q.shape[:2]:
        return jnp.zeros_like(v), state
    aligned = False
    if not any(isinstance(x, jax.core.Tracer) for x in (state.position, state.chunk_size)):
        began = np.asarray(state.chunk_size)[np.asarray(state.position) != 0]
        if (began != chunk_size).any():
            raise chunk_size_error(int(began[began != chunk_size][0]), chunk_size)
        aligned = not began.size
    v = nan_if_bad(v, mask)
    mask = jnp.ones(q.shape[:2], bool) if mask is None else as_mask("mask", mask)
    result: tuple[Array, MemoryState[Array]] = _scan(
        (q, k, v), (lr, momentum, decay), state, mask, chunk_size, aligned, recompute
    )
    return result


def memory_read(q: Float[Array, "B T Dk"], state: MemoryState[Array]) -> Float[Array, "B T Dv"]:
    """`M(q; W)`, without a write."""
    check_read(q, state)
    dtype = wide_dtype(q, *state.weights)
    weights = [layer.astype(dtype) for layer in state.weights]
    return read(jnp.asarray(q, dtype), weights).astype(jnp.result_type(q))


@partial(jax.jit, static_argnums=(4, 5, 6))
def _scan(
    tokens: tuple[Array, ...],
    gates: tuple[Gate, ...],
    state: MemoryState[Array],
    mask: Bool[Array, "B T"],
    chunk_size: int,
    aligned: bool,
    recompute: bool,
) -> tuple[Array, MemoryState[Array]]:
    """`aligned` says that every row is known to be at the start of a chunk."""
    dtype = wide_dtype(*tokens, *state.weights)
    count = math.ceil((mask.shape[1] + (0 if aligned else chunk_size - 1)) / chunk_size)
    stride = math.isqrt(count) if recompute else 1
    count = stride * math.ceil(count / stride)
    packing = Packing(mask, state.position, chunk_size, count)
    q, k, v = (packing.pack(x).astype(dtype) for x in tokens)
    lr, momentum, decay = (
        packing.pack(jnp.broadcast_to(jnp.asarray(x, dtype), mask.shape)) for x in gates
    )
    lr = jnp.where(
        ((state.position == 0) | (state.chunk_size == chunk_size))[None, :, None], lr, jnp.nan
    )
    taken = mask.sum(axis=1, dtype=state.position.dtype)
    end_chunk, position = jnp.divmod(state.position + taken, chunk_size)
    chunks = Chunk(q, k, v, lr, *coefficients(momentum, decay, packing.filled))
    steps = chunks, jnp.arange(count, dtype=end_chunk.dtype)

    # Storing a chunk's activations costs more time than working them out again.
    lean_chunk = jax.checkpoint(run_chunk, prevent_cse=False)

    def advance(carry: Any, step: tuple[Chunk, Array]) -> tuple[Any, Array]:
        (weights, moving, start), (chunk, index) = carry, step
        y, weights, moving = lean_chunk(chunk, weights, moving, weights if aligned else start)
        return (weights, moving, _select(index < end_chunk, weights, start)), y

    start = _select(state.position == 0, state.weights, state.chunk_start)
    carry = jax.tree.map(
        lambda x: x.astype(dtype), (list(state.weights), list(state.momentum), start)
    )
    if recompute:
        segments = jax.tree.map(lambda x: x.reshape(-1, stride, *x.shape[1:]), steps)
        carry, reads = jax.lax.scan(jax.checkpoint(partial(jax.lax.scan, advance)), carry, segments)
        reads = jax.lax.collapse(reads, 0, 2)
    else:
        carry, reads = jax.lax.scan(advance, carry, steps)
    position = position.astype(jnp.int32)
    stepped = MemoryState(
        carry[0], carry[1], carry[2], position, jnp.full_like(position, chunk_size), state.recent
    )
    return packing.unpack(reads).astype(tokens[2].dtype), stepped


def _select(rows: Bool[Array, "B"], chosen: Weights, others: Weights) -> list[Array]:
    return [jnp.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]
