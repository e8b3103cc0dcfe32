"""The recurrence over a whole sequence."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl._dtypes import wide_dtype
from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._documents import Documents, find_documents, restarted, without_non_finite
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
    lower_id_error,
    most_chunks,
    no_initial_error,
    positions_as_ids_error,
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
    position_ids: Int[Array, "B T"] | None = None,
    max_gradient: float | None = None,
) -> tuple[Float[Array, "B T Dv"], MemoryState[Array]]:
    """Writes each key and value into the memory by a gradient step, and reads each query.

    The memory is a small network `M(x; W)`: `x @ W1` for one layer, with SiLU between layers for more.
    Each row has its own. For each token `t`:

        g_t = gradient of sum((M(k_t; W) - v_t)^2) with respect to W, at the start of t's chunk
        S_t = momentum_t * S_(t-1) - lr_t * g_t
        W_t = (1 - decay_t) * W_(t-1) + S_t
        y_t = M(q_t; W_t)

    Gradients flow through the writes, to the tokens, the gates and the weights. A sequence that is fed
    in pieces gives the same result as the whole. The computation is in at least float32.

    `chunk_size`, `recompute` and `max_gradient` are static under `jit`.

    Args:
        q: The queries, `[B, T, Dk]`.
        k: The keys, `[B, T, Dk]`.
        v: The values, `[B, T, Dv]`.
        state: The memory to start from, from `init_state` or an earlier call.
        lr: The learning rate of each write, as `[B, T]` or one number.
        momentum: The fraction of `S` that each token keeps, as `[B, T]` or one number.
        decay: The fraction of `W` that each token forgets, as `[B, T]` or one number.
        chunk_size: How many tokens take their gradients at the same weights, and so are written in
            parallel. 1 is the fully sequential rule. Gates and reads are per token at every size.
        mask: `[B, T]`, 1 for the tokens to use. A masked token may hold anything. It changes nothing,
            does not count towards a chunk, and reads 0.
        recompute: Whether to save the weights of only about `2 sqrt(n)` of the `n` chunks for the
            backward pass, and recompute the others. This also happens whenever all of them would take
            more than 512 MiB in float32, and with `segment_ids`.
        segment_ids: `[B, T]` integers, for packed sequences. Where the id changes from one unmasked
            token to the next, a document begins, with the weights `initial`, no momentum and a new
            chunk. A call's first token continues `state` if its id is the last call's last, and begins a
            document if it is higher.
        initial: The weights that each new document starts from, in the shapes of `state.weights`. It
            defaults to `state.weights` if nothing has been written to them.
        position_ids: `[B, T]` integers, in place of `segment_ids`. A document begins at each 0.
        max_gradient: With `G^2 = max_gradient^2 * (1 + |v_t|^2) / 2`, a `g_t` longer than `G` is
            multiplied by `G^2 / |g_t|^2`. A deep memory can otherwise diverge.

    Returns:
        The reads `y`, as `[B, T, Dv]` in the dtype of `v`, and the `MemoryState` after the last token.

    Raises:
        ValueError: If the shapes do not match, `mask` holds anything but 0 and 1, `state` is in the
            middle of a chunk of another size, a document begins and `initial` is needed but missing,
            or `segment_ids` start lower than the last call ended or are positions.
            For traced values, all but the first give NaN instead.

    Examples:
        With `lr=0.25`, each write of the same pair halves the error. In one chunk, both gradients are
        taken at the first weights, so both steps have the full size.

        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import init_state, memory_scan
        >>> keys, values = jnp.ones((1, 2, 1)), jnp.full((1, 2, 1), 4.0)
        >>> state = init_state([jnp.zeros((1, 1, 1))])
        >>> gates = {"lr": 0.25, "momentum": 0.0, "decay": 0.0}
        >>> y, _ = memory_scan(keys, keys, values, state, **gates, chunk_size=1)
        >>> y.flatten().tolist()
        [2.0, 3.0]
        >>> y, _ = memory_scan(keys, keys, values, state, **gates, chunk_size=2)
        >>> y.flatten().tolist()
        [2.0, 4.0]

    References:
        Behrouz, Zhong and Mirrokni,
        [Titans: Learning to Memorize at Test Time](https://arxiv.org/abs/2501.00663), 2025
    """
    check_scan(q, k, v, state, {"lr": lr, "momentum": momentum, "decay": decay}, mask, chunk_size)
    check_segments(q, state, segment_ids, position_ids, initial)
    if 0 in q.shape[:2]:
        return jnp.zeros_like(v), state
    v = nan_if_bad(v, mask)
    mask = jnp.ones(q.shape[:2], bool) if mask is None else as_mask("mask", mask)
    documents = find_documents(state, mask, segment_ids, position_ids)
    if documents is None:
        options = chunk_size, recompute, _check_chunk_size(state, chunk_size), max_gradient
        result: tuple[Array, MemoryState[Array]] = _scan(
            (q, k, v), (lr, momentum, decay), state, list(state.weights), mask, None, *options
        )
        return result
    restarts = restarts_of(documents.ids, mask)
    is_invalid = _check_documents(documents, restarts, state, has_initial=initial is not None)
    initial, was_aligned = list(initial or state.weights), _is_aligned(state)
    state = restarted(state, documents.is_new, initial)
    options = (
        chunk_size,
        recompute,
        _check_chunk_size(state, chunk_size) or was_aligned,
        max_gradient,
    )
    gates = [jnp.broadcast_to(gate, mask.shape) for gate in (lr, momentum, decay)]
    (k, v, *gates), is_spoilt = without_non_finite([k, v, *gates], documents, mask)
    is_spoilt |= is_invalid[:, None]
    y, state = _scan((q, k, v), tuple(gates), state, initial, mask, restarts, *options)
    weights = [jnp.where(is_spoilt[:, -1, None, None], jnp.nan, layer) for layer in state.weights]
    state = state._replace(weights=weights, segment_id=documents.last_id)
    return jnp.where((is_spoilt & mask)[..., None], jnp.nan, y), state


def memory_read(q: Float[Array, "B T Dk"], state: MemoryState[Array]) -> Float[Array, "B T Dv"]:
    """Reads the memory without writing to it: `M(q; W)`.

    Args:
        q: The queries, `[B, T, Dk]`.
        state: The memory to read.

    Returns:
        The reads, as `[B, T, Dv]` in the dtype of `q`.

    Examples:
        A memory of one layer is a matrix.

        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import init_state, memory_read
        >>> state = init_state([jnp.array([[[3.0], [5.0]]])])
        >>> memory_read(jnp.array([[[1.0, 0.0], [1.0, 1.0]]]), state).tolist()
        [[[3.0], [8.0]]]
    """
    check_read(q, state)
    dtype = wide_dtype(q, *state.weights)
    weights = [layer.astype(dtype) for layer in state.weights]
    return read(jnp.asarray(q, dtype), weights).astype(jnp.result_type(q))


@partial(jax.jit, static_argnames=("chunk_size", "recompute", "aligned", "max_gradient"))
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
    max_gradient: float | None,
) -> tuple[Float[Array, "B T Dv"], MemoryState[Array]]:
    """Packs the tokens into chunks, runs those, and unpacks the reads.

    `aligned` says that every row is known to be at a chunk boundary.
    """
    dtype, length = wide_dtype(*qkv, *state.weights, *initial), mask.shape[1]
    layout = lay_out(mask, restarts, state.position, chunk_size)
    plan = _plan(layout, restarts, state, chunk_size, recompute, aligned, max_gradient)
    packing = Packing(mask, layout, len(plan.is_last), min(chunk_size, length))
    q, k, v = (packing.pack(x).astype(dtype) for x in qkv)
    lr, momentum, decay = (
        packing.pack(jnp.broadcast_to(jnp.asarray(gate, dtype), mask.shape)) for gate in gates
    )
    is_valid = (state.position == 0) | (state.chunk_size == chunk_size)
    lr = jnp.where(is_valid[None, :, None], lr, jnp.nan)  # a traced state cannot raise

    def cast(layers: Weights) -> list[Array]:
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
        state.segment_id,
    )


def _check_documents(
    documents: Documents,
    restarts: Bool[Array, "B T"],
    state: MemoryState[Array],
    *,
    has_initial: bool,
) -> Bool[Array, "B"]:
    """Raises for invalid rows or, if they are traced, returns them."""
    lacks_initial = (
        (state.chunk_size != 0) & (restarts.any(axis=1) | documents.is_new) & (not has_initial)
    )
    invalid = lacks_initial, *documents.invalid
    errors = no_initial_error, lower_id_error, positions_as_ids_error
    for rows, error in zip(invalid, errors, strict=True):
        if not isinstance(rows, jax.core.Tracer) and rows.any():
            raise error()
    return jnp.stack(invalid).any(axis=0)


def _is_aligned(state: MemoryState[Array]) -> bool:
    return not (isinstance(state.position, jax.core.Tracer) or np.asarray(state.position).any())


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
    max_gradient: float | None,
) -> Plan:
    """Shapes are static, so it plans for the most chunks that any row can need."""
    length, packed = layout.chunk.shape[1], restarts is not None
    chunks = most_chunks(length, chunk_size, aligned=aligned, packed=packed)
    # Most of a packed row's chunks stay empty, and only whole groups of them can be skipped.
    stride = checkpoint_stride(chunks, state.weights, recompute or packed)
    index = jnp.arange(stride * math.ceil(chunks / stride), dtype=layout.chunk.dtype)[:, None]
    return Plan(
        None if aligned else index == 0, index == layout.chunk[None, :, -1], stride, max_gradient
    )
