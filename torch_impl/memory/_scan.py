"""The recurrence over a whole sequence."""

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from torch_impl._masks import as_mask, has_values
from torch_impl.memory._chunk import Damping
from torch_impl.memory._documents import Documents, find_documents, restarted, without_non_finite
from torch_impl.memory._network import Weights, read, without_autocast
from torch_impl.memory._packing import Layout, Packing, lay_out, restarts_of, sources_of
from torch_impl.memory._sweep import Carry, Plan, Tokens, select, sweep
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

Gate = Float[Tensor, "B T"] | float


def memory_scan(
    q: Float[Tensor, "B T Dk"],
    k: Float[Tensor, "B T Dk"],
    v: Float[Tensor, "B T Dv"],
    state: MemoryState[Tensor],
    *,
    lr: Gate,
    momentum: Gate,
    decay: Gate,
    chunk_size: int = CHUNK_SIZE,
    mask: Shaped[Tensor, "B T"] | None = None,
    recompute: bool = False,
    segment_ids: Int[Tensor, "B T"] | None = None,
    initial: Weights | None = None,
    position_ids: Int[Tensor, "B T"] | None = None,
    max_gradient: float | None = None,
) -> tuple[Float[Tensor, "B T Dv"], MemoryState[Tensor]]:
    """Writes each key and value into the memory by a gradient step, and reads each query.

    The memory is a small network `M(x; W)`: `x @ W1` for one layer, with SiLU between layers for more.
    Each row has its own. For each token `t`:

        g_t = gradient of sum((M(k_t; W) - v_t)^2) with respect to W, at the start of t's chunk
        S_t = momentum_t * S_(t-1) - lr_t * g_t
        W_t = (1 - decay_t) * W_(t-1) + S_t
        y_t = M(q_t; W_t)

    Gradients flow through the writes, to the tokens, the gates and the weights. A sequence that is fed
    in pieces gives the same result as the whole. The computation is in at least float32.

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
            more than 512 MiB in float32.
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
            Under `torch.compile`, the last three give NaN instead.

    Examples:
        With `lr=0.25`, each write of the same pair halves the error. In one chunk, both gradients are
        taken at the first weights, so both steps have the full size.

        >>> import torch
        >>> from torch_impl.memory import init_state, memory_scan
        >>> keys, values = torch.ones((1, 2, 1)), torch.full((1, 2, 1), 4.0)
        >>> state = init_state([torch.zeros((1, 1, 1))])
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
    if not q.shape[:2].numel():
        return v + (q.sum() + k.sum()).to(v.dtype), state  # empty, but with a backward pass
    mask = q.new_ones(q.shape[:2], dtype=torch.bool) if mask is None else as_mask("mask", mask)
    documents = find_documents(state, mask, segment_ids, position_ids)
    options = mask, documents, chunk_size, recompute, max_gradient
    if documents is None:
        return _scan((q, k, v), (lr, momentum, decay), state, initial, *options)
    dtype = _compute_dtype(q, k, v, *state.weights)
    gates = [
        torch.as_tensor(x, dtype=dtype, device=q.device).expand(mask.shape)
        for x in (lr, momentum, decay)
    ]
    (k, v, lr, momentum, decay), is_spoilt = without_non_finite([k, v, *gates], documents, mask)
    y, state = _scan((q, k, v), (lr, momentum, decay), state, initial, *options)
    weights = [
        layer.masked_fill(is_spoilt[:, -1, None, None], torch.nan) for layer in state.weights
    ]
    state = MemoryState(weights, *state[1:-1], documents.last_id)
    return y.masked_fill((is_spoilt & mask)[..., None], torch.nan), state


def memory_read(q: Float[Tensor, "B T Dk"], state: MemoryState[Tensor]) -> Float[Tensor, "B T Dv"]:
    """Reads the memory without writing to it: `M(q; W)`.

    Args:
        q: The queries, `[B, T, Dk]`.
        state: The memory to read.

    Returns:
        The reads, as `[B, T, Dv]` in the dtype of `q`.

    Examples:
        A memory of one layer is a matrix.

        >>> import torch
        >>> from torch_impl.memory import init_state, memory_read
        >>> state = init_state([torch.tensor([[[3.0], [5.0]]])])
        >>> memory_read(torch.tensor([[[1.0, 0.0], [1.0, 1.0]]]), state).tolist()
        [[[3.0], [8.0]]]
    """
    check_read(q, state)
    dtype = _compute_dtype(q, *state.weights)
    with without_autocast(q):
        return read(q.to(dtype), [layer.to(dtype) for layer in state.weights]).to(q.dtype)


def _scan(
    qkv: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Gate, Gate, Gate],
    state: MemoryState[Tensor],
    initial: Weights | None,
    mask: Bool[Tensor, "B T"],
    documents: Documents | None,
    chunk_size: int,
    recompute: bool,
    max_gradient: float | None,
) -> tuple[Float[Tensor, "B T Dv"], MemoryState[Tensor]]:
    """Packs the tokens into chunks, runs those, and unpacks the reads."""
    dtype, length = _compute_dtype(*qkv, *state.weights, *(initial or ())), mask.shape[1]
    restarts = None
    if documents is not None:
        restarts = restarts_of(documents.ids, mask)
        lacks_initial = (
            (state.chunk_size != 0) & (restarts.any(1) | documents.is_new) & (initial is None)
        )
        state = restarted(state, documents.is_new, initial or state.weights)
    invalid = ((state.position != 0) & (state.chunk_size != chunk_size))[None]
    if documents is not None:
        invalid = torch.cat([invalid, lacks_initial[None], documents.invalid])
    layout = lay_out(mask, restarts, state.position, chunk_size)
    damping = Damping(max_gradient)
    plan = _plan(layout, mask, restarts, state, invalid, chunk_size, recompute, damping)
    packing = Packing(mask, layout, len(plan.resets), min(chunk_size, length), plan.is_dense)
    with without_autocast(qkv[0]):
        q, k, v = (packing.pack(x).to(dtype) for x in qkv)
        lr, momentum, decay = (
            packing.pack(torch.as_tensor(gate, dtype=dtype, device=q.device).expand(mask.shape))
            for gate in gates
        )
        if torch.compiler.is_compiling():  # `_plan` cannot raise there
            lr = torch.where(invalid.any(0)[:, None], torch.nan, lr)

        def cast(layers: Weights) -> list[Tensor]:
            # The recomputation must not see what the caller later writes into the state.
            return [x.to(dtype, copy=recompute) for x in layers]

        start = select(state.position == 0, state.weights, state.chunk_start)
        weights, last_momentum, start = cast(state.weights), cast(state.momentum), cast(start)
        carry, initial = Carry(weights, last_momentum, start), cast(initial or state.weights)
        if restarts is not None:
            restarts = packing.pack(restarts).bool() if plan.reset_chunks else None
        tokens = Tokens(q, k, v, lr, momentum, decay, packing.filled, restarts)
        reads, carry = sweep(plan, tokens, carry, initial)
    state = _next_state(state, carry, layout, chunk_size)
    return packing.unpack(reads).to(qkv[2].dtype), state


def _next_state(
    state: MemoryState[Tensor], carry: Carry, layout: Layout, chunk_size: int
) -> MemoryState[Tensor]:
    position = layout.position.int()
    return MemoryState(
        list(carry.weights),
        list(carry.momentum),
        select(position == 0, carry.weights, carry.start),
        position,
        torch.full_like(position, chunk_size),
        state.recent,
        state.segment_id,
    )


def _plan(
    layout: Layout,
    mask: Bool[Tensor, "B T"],
    restarts: Bool[Tensor, "B T"] | None,
    state: MemoryState[Tensor],
    invalid: Bool[Tensor, "faults B"],
    chunk_size: int,
    recompute: bool,
    damping: Damping,
) -> Plan:
    """Also raises for `invalid` rows. This is the scan's only host synchronization."""
    last, (rows, length) = layout.chunk[:, -1], layout.chunk.shape
    chunks = most_chunks(length, chunk_size, aligned=False, packed=restarts is not None)
    resets = last.new_zeros((chunks, rows), dtype=torch.bool)
    if restarts is not None:
        resets = sources_of(layout.chunk, restarts & (layout.offset == 0), chunks).T >= 0
    if not has_values(last):
        stride = checkpoint_stride(chunks, state.weights, recompute)
        resetting = range(0 if restarts is None else chunks)
        return Plan(resets, last, resetting, range(chunks), stride, damping)
    dense = mask.all() & ((last + 1) * min(chunk_size, length) == length).all()
    summary = [
        (state.chunk_size * invalid[:1]).amax(1),
        dense[None],
        invalid[1:].any(1),
        last,
        resets.any(1),
    ]
    other_size, is_dense, *rest = torch.cat(summary).tolist()
    if other_size:
        raise chunk_size_error(other_size, chunk_size)
    for error in (no_initial_error, lower_id_error, positions_as_ids_error)[: len(invalid) - 1]:
        if rest.pop(0):
            raise error()
    last_chunks = set(rest[:rows])
    reset_chunks = {index for index, has_reset in enumerate(rest[rows:]) if has_reset}
    chunks = max(last_chunks) + 1
    stride = checkpoint_stride(chunks, state.weights, recompute)
    return Plan(resets[:chunks], last, reset_chunks, last_chunks, stride, damping, bool(is_dense))


def _compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
