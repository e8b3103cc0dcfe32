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
from jax_impl.memory._packing import Layout, Packing, lay_out, restarts_of
from jax_impl.memory._sweep import Carry, Plan, Tokens, select, sweep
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
    aligned = _check_chunk_size(state, chunk_size)
    v = nan_if_bad(v, mask)
    mask = jnp.ones(q.shape[:2], bool) if mask is None else as_mask("mask", mask)
    restarts = None if segment_ids is None else restarts_of(segment_ids, mask)
    if restarts is not None and initial is None:
        lacks_initial = (state.chunk_size != 0) & restarts.any(axis=1)
        if not isinstance(lacks_initial, jax.core.Tracer) and lacks_initial.any():
            raise no_initial_error()
        v = jnp.where(lacks_initial[:, None, None], jnp.nan, v)
    qkv, gates, initial = (q, k, v), (lr, momentum, decay), list(initial or state.weights)
    result: tuple[Array, MemoryState[Array]] = _scan(
        qkv, gates, state, initial, mask, restarts, chunk_size, recompute, aligned
    )
    return result


def memory_read(q: Float[Array, "B T Dk"], state: MemoryState[Array]) -> Float[Array, "B T Dv"]:
    """`M(q; W)`, without a write."""
    check_read(q, state)
    dtype = wide_dtype(q, *state.weights)
    weights = [layer.astype(dtype) for layer in state.weights]
    return read(jnp.asarray(q, dtype), weights).astype(jnp.result_type(q))


@partial(jax.jit, static_argnames=("chunk_size", "recompute", "aligned"))
def _scan(
    qkv: tuple[Array, Array, Array],
    gates: tuple[Gate, Gate, Gate],
    state: MemoryState[Array],
    initial: Weights,
    mask: Bool[Array, "B T"],
    restarts: Bool[Array, "B T"] | None,
    chunk_size: int,
    recompute: bool,
    aligned: bool,
) -> tuple[Float[Array, "B T Dv"], MemoryState[Array]]:
    """Packs the tokens into chunks, runs those, and unpacks the reads.

    `aligned` says that every row is known to be at a chunk boundary.
    """
    dtype, length = wide_dtype(*qkv, *state.weights, *initial), mask.shape[1]
    layout = lay_out(mask, restarts, state.position, chunk_size)
    plan = _plan(layout, restarts, state, chunk_size, recompute, aligned)
    packing = Packing(mask, layout, len(plan.is_last), min(chunk_size, length))
    q, k, v = (packing.pack(x).astype(dtype) for x in qkv)
    lr, momentum, decay = (
        packing.pack(jnp.broadcast_to(jnp.asarray(gate, dtype), mask.shape)) for gate in gates
    )
    is_valid = (state.position == 0) | (state.chunk_size == chunk_size)
    lr = jnp.where(is_valid[None, :, None], lr, jnp.nan)  # a traced state cannot raise

    def cast(layers: Weights) -> Weights:
        return [x.astype(dtype) for x in layers]

    start = select(state.position == 0, state.weights, state.chunk_start)
    weights, last_momentum, start = cast(state.weights), cast(state.momentum), cast(start)
    carry, initial = Carry(weights, last_momentum, start), cast(initial)
    if restarts is not None:
        restarts = packing.pack(restarts)
    tokens = Tokens(q, k, v, lr, momentum, decay, packing.filled, restarts)
    reads, carry = sweep(plan, tokens, carry, initial)
    state = _next_state(state, carry, layout, chunk_size)
    return packing.unpack(reads).astype(qkv[2].dtype), state


def _next_state(
    state: MemoryState[Array], carry: Carry, layout: Layout, chunk_size: int
) -> MemoryState[Array]:
    position = layout.position.astype(jnp.int32)
    return MemoryState(
        list(carry.weights),
        list(carry.momentum),
        select(position == 0, carry.weights, carry.start),
        position,
        jnp.full_like(position, chunk_size),
        state.recent,
    )


def _check_chunk_size(state: MemoryState[Array], chunk_size: int) -> bool:
    """Raises if a row is inside a chunk of another size, unless the state is traced.

    Returns:
        Whether every row is known to be at a chunk boundary.
    """
    if any(isinstance(x, jax.core.Tracer) for x in (state.position, state.chunk_size)):
        return False
    open_sizes = np.asarray(state.chunk_size)[np.asarray(state.position) != 0]
    other_sizes = open_sizes[open_sizes != chunk_size]
    if other_sizes.size:
        raise chunk_size_error(int(other_sizes[0]), chunk_size)
    return not open_sizes.size


def _plan(
    layout: Layout,
    restarts: Bool[Array, "B T"] | None,
    state: MemoryState[Array],
    chunk_size: int,
    recompute: bool,
    aligned: bool,
) -> Plan:
    """Shapes are static, so it plans for the most chunks that any row can need."""
    length, packed = layout.chunk.shape[1], restarts is not None
    chunks = most_chunks(length, chunk_size, aligned=aligned, packed=packed)
    # Most of a packed row's chunks stay empty, and only whole groups of them can be skipped.
    stride = checkpoint_stride(chunks, state.weights, recompute or packed)
    index = jnp.arange(stride * math.ceil(chunks / stride), dtype=layout.chunk.dtype)[:, None]
    return Plan(None if aligned else index == 0, index == layout.chunk[None, :, -1], stride)
