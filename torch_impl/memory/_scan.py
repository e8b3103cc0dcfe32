"""The recurrence over a whole sequence."""

import functools
import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_impl._masks import as_mask
from torch_impl.memory._chunk import Chunk, coefficients, run_chunk
from torch_impl.memory._network import Weights, read, without_autocast
from torch_impl.memory._packing import Packing
from twinspec.memory import CHUNK_SIZE, MemoryState, check_read, check_scan, chunk_size_error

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
        recompute: Keep about `2 sqrt(n)` of the `n` chunks' weights for the backward pass, and not all,
            at the cost of a second forward pass.
    """
    gates = {"lr": lr, "momentum": momentum, "decay": decay}
    check_scan(q, k, v, state, gates, mask, chunk_size)
    if not q.shape[:2].numel():
        return v + (q.sum() + k.sum()).to(v.dtype), state  # as empty, but with a backward pass
    dtype, result_dtype = _widest(q, k, v, *state.weights), v.dtype
    mask = q.new_ones(q.shape[:2], dtype=torch.bool) if mask is None else as_mask("mask", mask)
    ends = state.position + mask.sum(1)
    count, first_end = _plan(state, ends, q.shape[1], chunk_size)
    packing = Packing(mask, state.position, chunk_size, count)
    with without_autocast(q):
        q, k, v = (packing.pack(x).to(dtype) for x in (q, k, v))
        lr, momentum, decay = (
            packing.pack(torch.as_tensor(gate, dtype=dtype, device=q.device).expand(mask.shape))
            for gate in gates.values()
        )
        if torch.compiler.is_compiling():  # where `_plan` cannot raise
            lr = torch.where(_interrupted(state, chunk_size)[:, None], torch.nan, lr)
        fields = q, k, v, -2 * lr[..., None], *coefficients(momentum, decay, packing.filled)
        chunks = [Chunk(*one) for one in zip(*(field.unbind() for field in fields), strict=True)]
        start = _select(state.position == 0, state.weights, state.chunk_start)
        # A second forward pass must not see what the caller has since written into the state.
        given = state.weights, state.momentum, start
        carry = [[x.to(dtype, copy=recompute) for x in layers] for layers in given]
        reads: list[Tensor] = []
        stride = math.isqrt(count) if recompute else count
        run = functools.partial(checkpoint, _run, use_reentrant=False) if recompute else _run
        for at in range(0, count, stride):
            more, carry = run(chunks[at : at + stride], at, carry, ends // chunk_size, first_end)
            reads += more
    position = (ends % chunk_size).int()
    stepped = MemoryState(
        carry[0], carry[1], carry[2], position, torch.full_like(position, chunk_size), state.recent
    )
    return packing.unpack(reads).to(result_dtype), stepped


def memory_read(q: Float[Tensor, "B T Dk"], state: MemoryState[Tensor]) -> Float[Tensor, "B T Dv"]:
    """`M(q; W)`, without a write."""
    check_read(q, state)
    dtype = _widest(q, *state.weights)
    with without_autocast(q):
        return read(q.to(dtype), [layer.to(dtype) for layer in state.weights]).to(q.dtype)


def _plan(
    state: MemoryState[Tensor], ends: Int[Tensor, "B"], length: int, chunk_size: int
) -> tuple[int, int]:
    """How many chunks it takes, and the first that some row may end in. The one visit to the host."""
    if torch.compiler.is_compiling() or ends.is_meta:
        return (length + 2 * chunk_size - 2) // chunk_size, 0
    began = (state.chunk_size * _interrupted(state, chunk_size)).max()
    other_size, least, most = torch.stack([began, *ends.aminmax()]).tolist()
    if other_size:
        raise chunk_size_error(other_size, chunk_size)
    return max(1, math.ceil(most / chunk_size)), least // chunk_size


def _run(
    chunks: Sequence[Chunk],
    offset: int,
    carry: list[list[Tensor]],
    end_chunk: Int[Tensor, "B"],
    first_end: int,
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """`start` comes in as chunk 0's starting weights, and leaves as those of each row's `end_chunk`."""
    reads, (weights, moving, start) = [], carry
    for index, chunk in enumerate(chunks, offset):
        y, weights, moving = run_chunk(chunk, weights, moving, weights if index else start)
        reads.append(y)
        if index + 1 >= first_end:
            start = _select(end_chunk == index + 1, weights, start)
    return reads, [weights, moving, start]


def _interrupted(state: MemoryState[Tensor], chunk_size: int) -> Tensor:
    return (state.position != 0) & (state.chunk_size != chunk_size)


def _select(rows: Tensor, chosen: Weights, others: Weights) -> list[Tensor]:
    return [torch.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]


def _widest(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
