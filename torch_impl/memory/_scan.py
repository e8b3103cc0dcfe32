"""The recurrence over a whole sequence."""

import functools

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_impl._masks import as_mask, has_values
from torch_impl.memory._chunk import coefficients
from torch_impl.memory._network import Weights, read, without_autocast
from torch_impl.memory._packing import Layout, Packing, lay_out, restarts_of, sources_of
from torch_impl.memory._sweep import Carry, Plan, needs_autograd, select, sweep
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
) -> tuple[Float[Tensor, "B T Dv"], MemoryState[Tensor]]:
    """Write each key and value into the memory, and read each query (Behrouz et al., 2025).

        g_t = gradient in W of sum((M(k_t; W) - v_t)^2), at the weights at the start of t's chunk
        S_t = momentum_t * S_(t-1) - lr_t * g_t
        W_t = (1 - decay_t) * W_(t-1) + S_t
        y_t = M(q_t; W_t)

    Example:
        >>> from torch_impl.memory import init_state
        >>> key, value = torch.tensor([[[1.0, 0.0]]]), torch.tensor([[[3.0]]])
        >>> state = init_state([torch.zeros(1, 2, 1)])
        >>> y, state = memory_scan(key, key, value, state, lr=0.5, momentum=0.0, decay=0.0)
        >>> y.item(), memory_read(key, state).item()
        (3.0, 3.0)

    Args:
        mask: Where it is false, a token changes nothing and reads 0.
        recompute: Keep about `2 sqrt(n)` of the `n` chunks' weights for the backward pass, and write
            the others again. That also happens whenever all would take more than 512 MiB.
        segment_ids: Where the id changes from one unmasked token to the next, a document begins: with
            the weights `initial`, no momentum, and a new chunk. A call's first token continues `state`.
        initial: In the shapes of `state.weights`. By default those, if nothing has been written to them.
    """
    gates = {"lr": lr, "momentum": momentum, "decay": decay}
    check_scan(q, k, v, state, gates, mask, chunk_size)
    check_segments(q, state, segment_ids, initial)
    if not q.shape[:2].numel():
        return v + (q.sum() + k.sum()).to(v.dtype), state  # as empty, but with a backward pass
    dtype, result_dtype = _widest(q, k, v, *state.weights, *(initial or ())), v.dtype
    mask = q.new_ones(q.shape[:2], dtype=torch.bool) if mask is None else as_mask("mask", mask)
    restarts = None if segment_ids is None else restarts_of(segment_ids, mask)
    layout = lay_out(mask, restarts, state.position, chunk_size)
    faults = _faults(state, chunk_size, restarts if initial is None else None)
    plan = _plan(layout, mask, restarts, state, faults, chunk_size, recompute)
    packing = Packing(mask, layout, len(plan.fresh), min(chunk_size, q.shape[1]), plan.in_place)
    with without_autocast(q):
        q, k, v = (packing.pack(x).to(dtype) for x in (q, k, v))
        lr, momentum, decay = (
            packing.pack(torch.as_tensor(gate, dtype=dtype, device=q.device).expand(mask.shape))
            for gate in gates.values()
        )
        if torch.compiler.is_compiling():  # where `_plan` cannot raise
            lr = torch.where(faults.any(0)[:, None], torch.nan, lr)
        start = select(state.position == 0, state.weights, state.chunk_start)
        # A second forward pass must not see what the caller has since written into the state.
        weights, moving, start, again = (
            [x.to(dtype, copy=recompute) for x in layers]
            for layers in (state.weights, state.momentum, start, initial or state.weights)
        )
        by_hand = not needs_autograd(
            q, k, v, lr, momentum, decay, *weights, *moving, *start, *again
        )
        lean = functools.partial(checkpoint, coefficients, use_reentrant=False)
        packed = packing.pack(restarts).bool() if restarts is not None and plan.restarts else None
        shares = (lean if by_hand else coefficients)(momentum, decay, packing.filled, packed)
        fields = q, k, v, -2 * lr[..., None], *shares
        reads, carry = sweep(plan, fields, Carry(weights, moving, start), again, by_hand=by_hand)
    position = layout.position.int()
    stepped = MemoryState(
        list(carry.weights),
        list(carry.momentum),
        select(position == 0, carry.weights, carry.start),
        position,
        torch.full_like(position, chunk_size),
        state.recent,
    )
    return packing.unpack(reads).to(result_dtype), stepped


def memory_read(q: Float[Tensor, "B T Dk"], state: MemoryState[Tensor]) -> Float[Tensor, "B T Dv"]:
    """`M(q; W)`, without a write."""
    check_read(q, state)
    dtype = _widest(q, *state.weights)
    with without_autocast(q):
        return read(q.to(dtype), [layer.to(dtype) for layer in state.weights]).to(q.dtype)


def _faults(
    state: MemoryState[Tensor], chunk_size: int, without_initial: Bool[Tensor, "B T"] | None
) -> Bool[Tensor, "2 B"]:
    """The rows in a chunk of another size, and those that restart but have lost their first weights."""
    interrupted = (state.position != 0) & (state.chunk_size != chunk_size)
    restart = False if without_initial is None else without_initial.any(1)
    return torch.stack([interrupted, (state.chunk_size != 0) & restart])


def _plan(
    layout: Layout,
    mask: Bool[Tensor, "B T"],
    restarts: Bool[Tensor, "B T"] | None,
    state: MemoryState[Tensor],
    faults: Bool[Tensor, "2 B"],
    chunk_size: int,
    recompute: bool,
) -> Plan:
    """The one visit to the host."""
    last, length = layout.chunk[:, -1], layout.chunk.shape[1]
    most = most_chunks(length, chunk_size, aligned=False, packed=restarts is not None)
    fresh = last.new_zeros((most, len(last)), dtype=torch.bool)
    if restarts is not None:
        fresh = sources_of(layout.chunk, restarts & (layout.place == 0), most).T >= 0
    if not has_values(last):
        stride = checkpoint_stride(most, state.weights, recompute)
        return Plan(fresh, last, range(0 if restarts is None else most), range(most), stride)
    is_full = mask.all() & ((last + 1) * min(chunk_size, length) == length).all()
    seen = [(state.chunk_size * faults).amax(1), is_full[None], last, fresh.any(1)]
    other_size, is_lost, in_place, *rest = torch.cat(seen).tolist()
    if other_size:
        raise chunk_size_error(other_size, chunk_size)
    if is_lost:
        raise no_initial_error()
    ends, restarting = set(rest[: len(last)]), {at for at, x in enumerate(rest[len(last) :]) if x}
    stride = checkpoint_stride(count := max(ends) + 1, state.weights, recompute)
    return Plan(fresh[:count], last, restarting, ends, stride, bool(in_place))


def _widest(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
