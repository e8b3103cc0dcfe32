"""The recurrence over a whole sequence."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl._dtypes import wide_dtype
from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import Weights, read
from jax_impl.memory._packing import Packing, lay_out, restarts_of
from jax_impl.memory._sweep import Carry, Steps, select, sweep
from twinspec.memory import (
    CHUNK_SIZE,
    MemoryState,
    check_read,
    check_scan,
    check_segments,
    checkpoint_stride,
    chunk_size_error,
    most_chunks,
    no_initial_error,
)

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
    segment_ids: Int[Array, "B T"] | None = None,
    initial: Weights | None = None,
) -> tuple[Float[Array, "B T Dv"], MemoryState[Array]]:
    """Write each key and value into the memory, and read each query (Behrouz et al., 2025).

        g_t = gradient in W of sum((M(k_t; W) - v_t)^2), at the weights at the start of t's chunk
        S_t = momentum_t * S_(t-1) - lr_t * g_t
        W_t = (1 - decay_t) * W_(t-1) + S_t
        y_t = M(q_t; W_t)

    The arguments are those of `torch_impl.memory.memory_scan`. `chunk_size` and `recompute` are static.
    Under `jit`, a row that is in the middle of a chunk of another size gives NaN, and so does one
    that needs `initial` and lacks it.

    Example:
        >>> from jax_impl.memory import init_state
        >>> key, value = jnp.array([[[1.0, 0.0]]]), jnp.array([[[3.0]]])
        >>> state = init_state([jnp.zeros((1, 2, 1))])
        >>> y, state = memory_scan(key, key, value, state, lr=0.5, momentum=0.0, decay=0.0)
        >>> y.item(), memory_read(key, state).item()
        (3.0, 3.0)
    """
    check_scan(q, k, v, state, {"lr": lr, "momentum": momentum, "decay": decay}, mask, chunk_size)
    check_segments(q, state, segment_ids, initial)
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
    restarts = None if segment_ids is None else restarts_of(segment_ids, mask)
    if restarts is not None and initial is None:
        is_lost = (state.chunk_size != 0) & restarts.any(axis=1)
        if not isinstance(is_lost, jax.core.Tracer) and is_lost.any():
            raise no_initial_error()
        v = jnp.where(is_lost[:, None, None], jnp.nan, v)
    again = list(initial or state.weights)
    result: tuple[Array, MemoryState[Array]] = _scan(
        (q, k, v),
        (lr, momentum, decay),
        state,
        again,
        mask,
        restarts,
        chunk_size,
        aligned,
        recompute,
    )
    return result


def memory_read(q: Float[Array, "B T Dk"], state: MemoryState[Array]) -> Float[Array, "B T Dv"]:
    """`M(q; W)`, without a write."""
    check_read(q, state)
    dtype = wide_dtype(q, *state.weights)
    weights = [layer.astype(dtype) for layer in state.weights]
    return read(jnp.asarray(q, dtype), weights).astype(jnp.result_type(q))


@partial(jax.jit, static_argnums=(6, 7, 8))
def _scan(
    tokens: tuple[Array, ...],
    gates: tuple[Gate, ...],
    state: MemoryState[Array],
    initial: Weights,
    mask: Bool[Array, "B T"],
    restarts: Bool[Array, "B T"] | None,
    chunk_size: int,
    aligned: bool,
    recompute: bool,
) -> tuple[Array, MemoryState[Array]]:
    """`aligned` says that every row is known to be at the start of a chunk."""
    dtype, length = wide_dtype(*tokens, *state.weights, *initial), mask.shape[1]
    count = most_chunks(length, chunk_size, aligned=aligned, packed=restarts is not None)
    # Most of a packed row's chunks are spare, and only whole groups of them can be skipped.
    stride = checkpoint_stride(count, state.weights, recompute or restarts is not None)
    count = stride * math.ceil(count / stride)
    layout = lay_out(mask, restarts, state.position, chunk_size)
    packing = Packing(mask, layout, count, min(chunk_size, length))
    q, k, v = (packing.pack(x).astype(dtype) for x in tokens)
    lr, momentum, decay = (
        packing.pack(jnp.broadcast_to(jnp.asarray(x, dtype), mask.shape)) for x in gates
    )
    lr = jnp.where(
        ((state.position == 0) | (state.chunk_size == chunk_size))[None, :, None], lr, jnp.nan
    )
    index = jnp.arange(count, dtype=layout.chunk.dtype)[:, None]
    steps = Steps(
        *(q, k, v, lr, momentum, decay),
        filled=packing.filled,
        restarts=None if restarts is None else packing.pack(restarts),
        is_first=None if aligned else index == 0,
        is_last=index == layout.chunk[None, :, -1],
    )
    start = select(state.position == 0, state.weights, state.chunk_start)
    carry, initial = jax.tree.map(
        lambda x: x.astype(dtype),
        (Carry(list(state.weights), list(state.momentum), start), initial),
    )
    reads, carry = sweep(steps, carry, initial, stride)
    position = layout.position.astype(jnp.int32)
    stepped = MemoryState(
        list(carry.weights),
        list(carry.momentum),
        select(position == 0, carry.weights, carry.start),
        position,
        jnp.full_like(position, chunk_size),
        state.recent,
    )
    return packing.unpack(reads).astype(tokens[2].dtype), stepped
