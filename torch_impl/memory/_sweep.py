"""The loop over the chunks. For the backward pass it saves their weights, not their activations."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torch_impl._masks import has_values
from torch_impl.devices import on_accelerator
from torch_impl.memory._batched import GroupGradient, Step, read_group
from torch_impl.memory._chunk import (
    Chunk,
    Damping,
    chunk_of,
    coefficients,
    layers_of,
    read_chunk,
    updates_of,
    write_chunk,
)
from torch_impl.memory._chunk_derivative import ChunkGradient
from torch_impl.memory._network import Factors, Weights, without_autocast

_FIELDS = len(Chunk._fields)
_BATCHED_CHUNKS = (
    32  # while a group runs, each of its chunks needs about eight copies of the weights
)


class Plan(NamedTuple):
    """What the sweep does at which chunk.

    Attributes:
        resets: Whether a row's chunk starts from the initial weights.
        last: The chunk that each row ends in.
        reset_chunks: Every chunk that resets some row, and perhaps others.
        last_chunks: Every chunk in `last`, and perhaps others.
        stride: The weights of every `stride`-th chunk are saved for the backward pass.
        damping: What is done about gradients that are too long.
        is_dense: Whether the tokens are known to fill their chunks in order, without padding.
    """

    resets: Bool[Tensor, "chunks B"]
    last: Int[Tensor, "B"]
    reset_chunks: Collection[int]
    last_chunks: Collection[int]
    stride: int
    damping: Damping
    is_dense: bool = False

    def groups(self) -> list[range]:
        """The chunks that are batched or recomputed together."""
        size = _BATCHED_CHUNKS if self.is_batched and self.stride == 1 else self.stride
        chunks = range(len(self.resets))
        return [chunks[first : first + size] for first in chunks[::size]]

    @property
    def is_batched(self) -> bool:
        return not torch.compiler.is_compiling() and on_accelerator(self.resets)


class Tokens(NamedTuple):
    """The tokens and their gates, packed into chunks."""

    q: Float[Tensor, "chunks B C Dk"]
    k: Float[Tensor, "chunks B C Dk"]
    v: Float[Tensor, "chunks B C Dv"]
    lr: Float[Tensor, "chunks B C"]
    momentum: Float[Tensor, "chunks B C"]
    decay: Float[Tensor, "chunks B C"]
    filled: Bool[Tensor, "chunks B C"]  # false for padding
    restarts: Bool[Tensor, "chunks B C"] | None  # true where a document begins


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


class _Inputs(NamedTuple):
    """Everything that the sweep is differentiated with respect to."""

    chunks: Chunk  # stacked along a new first axis
    carry: Carry
    initial: Weights


class _Snapshot(NamedTuple):
    """The memory at the start of a chunk, saved for the backward pass."""

    weights: Weights
    momentum: Weights


def sweep(
    plan: Plan, tokens: Tokens, carry: Carry, initial: Weights
) -> tuple[Float[Tensor, "B chunks*C Dv"], Carry]:
    """Runs every chunk, and returns the reads and the last carry.

    Damping is rarely needed, and the hand-written backward pass lacks it. So the first try is without.
    """
    if tokens.q.is_meta:  # a dry run should cost what an ordinary run does
        plan = plan._replace(damping=Damping(None))
    limit = plan.damping.max_gradient
    if (
        limit is not None
        and has_values(tokens.q)
        and not torch._C._are_functorch_transforms_active()
    ):
        flags: list[Tensor] = []
        result = _sweep(plan._replace(damping=Damping(limit, flags)), tokens, carry, initial)
        if not torch.cat(flags).any():
            return result
    return _sweep(plan, tokens, carry, initial)


def _sweep(plan: Plan, tokens: Tokens, carry: Carry, initial: Weights) -> tuple[Tensor, Carry]:
    is_damped = plan.damping.max_gradient is not None and plan.damping.flags is None
    q, k, v, lr, momentum, decay, filled, restarts = tokens
    layers = *carry.weights, *carry.momentum, *carry.start, *initial
    is_plain_backward = not _needs_autograd(q, k, v, lr, momentum, decay, *layers)
    if is_damped or not is_plain_backward:
        chunks = chunk_of(q, k, v, lr, coefficients(momentum, decay, filled, restarts))
        inputs = _Inputs(chunks, carry, initial)
        return _forward(plan, inputs, recompute=torch.compiler.is_compiling() or is_plain_backward)
    coefs = checkpoint(coefficients, momentum, decay, filled, restarts, use_reentrant=False)
    reads, *last = _Sweep.apply(plan, *chunk_of(q, k, v, lr, coefs), *layers)  # type: ignore[no-untyped-call]
    return reads, Carry(*_split(last, 3))


def select(rows: Bool[Tensor, "B"], chosen: Weights, others: Weights) -> list[Tensor]:
    """`chosen` in the given rows, and `others` elsewhere."""
    return [torch.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]


def _forward(
    plan: Plan,
    inputs: _Inputs,
    *,
    recompute: bool = False,
    snapshots: list[_Snapshot] | None = None,
) -> tuple[Tensor, Carry]:
    """Appends to `snapshots`, if it is given, at every `stride`-th chunk but the first."""
    chunks, carry = _unbind(inputs.chunks), inputs.carry
    run_group: Any = _run_group
    if recompute and plan.stride > 1:
        run_group = functools.partial(checkpoint, _run_group, use_reentrant=False)
    reads: list[Tensor] = []
    for group in plan.groups():
        group_chunks = chunks[group.start : group.stop]
        group_reads, carry = run_group(plan, group_chunks, carry, inputs.initial, group, snapshots)
        reads += group_reads
    return torch.cat(reads, 1), carry


def _run_group(
    plan: Plan,
    chunks: Sequence[Chunk],
    carry: Carry,
    initial: Weights,
    group: range,
    snapshots: list[_Snapshot] | None,
) -> tuple[list[Tensor], Carry]:
    weights, momentum, start = carry
    reads, steps, is_batched = [], [], plan.is_batched
    for index, chunk in zip(group, chunks, strict=True):
        if snapshots is not None and index and index % plan.stride == 0:
            snapshots.append(_Snapshot(weights, momentum))
        step = Step(chunk, weights if index else start, weights, momentum)
        updates = updates_of(chunk, step.start)
        if not (is_batched and plan.damping.flags is not None):  # the batched reads flag them then
            updates = plan.damping(updates, chunk)
        layers = layers_of(updates, weights, momentum)
        if index and index in plan.last_chunks:
            start = select(plan.last == index, weights, start)
        if is_batched:
            steps.append(step)
        else:
            reads.append(read_chunk(chunk, layers))
        weights, momentum = write_chunk(chunk, layers)
        _reset_(plan, index + 1, weights, momentum, initial)
    return read_group(steps, plan.damping) if steps else reads, Carry(weights, momentum, start)


def _reset_(plan: Plan, index: int, weights: Weights, momentum: Weights, initial: Weights) -> None:
    """Resets the rows whose chunk `index` begins a document, even if they hold NaN."""
    if index in plan.reset_chunks:
        rows = plan.resets[index, :, None, None]
        for w, s, initial_w in zip(weights, momentum, initial, strict=True):
            w.masked_fill_(rows, 0).addcmul_(rows.to(w.dtype), initial_w)
            s.masked_fill_(rows, 0)


def _needs_autograd(*inputs: Tensor) -> bool:
    """False only if these will be differentiated by a plain backward pass, which `_Sweep` handles."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    is_dual = any(forward_ad.unpack_dual(x).tangent is not None for x in inputs)
    return is_dual or not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))


class _Sweep(torch.autograd.Function):
    """The sweep with its hand-written backward pass. Autograd needs `_Inputs` as flat tensors."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *flat: Tensor) -> tuple[Tensor, ...]:
        snapshots: list[_Snapshot] = []
        reads, carry = _forward(plan, _unflatten(flat), snapshots=snapshots)
        ctx.plan, ctx.input_count, ctx.reads_shape = plan, len(flat), reads.shape
        ctx.save_for_backward(*flat, *(x for saved in snapshots for x in _flatten(saved)))
        ctx.set_materialize_grads(False)
        return reads, *_flatten(carry)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        flat, flat_snapshots = saved[: ctx.input_count], saved[ctx.input_count :]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(flat))
        # It derives from every incoming gradient, so that it is batched if `vmap` has batched any.
        zero = torch.stack([grad.sum() for grad in given]).new_zeros(())
        shapes = [ctx.reads_shape, *(x.shape for x in flat[_FIELDS:])]
        copies = [
            zero.new_zeros(shape) if grad is None else grad + zero
            for grad, shape in zip(grads, shapes, strict=False)
        ]
        with without_autocast(zero):
            if torch.is_grad_enabled():
                return None, *_backward_by_autograd(ctx.plan, flat, copies)
            inputs, d_carry = _unflatten(flat), Carry(*_split(copies[1:], 3))
            snapshots = _snapshots(inputs.carry, flat_snapshots)
            d_inputs = _backward(ctx.plan, inputs, snapshots, copies[0], d_carry)
            return None, *d_inputs.chunks, *_flatten(d_inputs.carry), *d_inputs.initial


def _backward_by_autograd(
    plan: Plan, flat: Sequence[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """For second derivatives. It uses views, so that no input counts as a function of another."""
    views = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in flat]
    reads, carry = _forward(plan, _unflatten(views))
    results = reads, *_flatten(carry)
    return torch.autograd.grad(results, views, grads, create_graph=True, allow_unused=True)


def _backward(
    plan: Plan, inputs: _Inputs, snapshots: list[_Snapshot], d_y: Tensor, d_carry: Carry
) -> _Inputs:
    """Recomputes each group's weights and updates, and backpropagates through it.

    Recomputing repeats some matrix products, but only the weights have to be saved. The gradients are
    accumulated in place, in `d_carry`, which autograd would not do.
    """
    chunks = _unbind(inputs.chunks)
    d_reads = d_y.chunk(len(chunks), 1)
    d_weights, d_momentum, d_start = d_carry
    d_initial = [torch.zeros_like(x) for x in d_weights]
    d_chunks = []
    # Foreach operators do not accept gradients that `vmap` has batched, as for a vectorized Jacobian.
    is_batched = plan.is_batched and torch._C._has_storage(d_y)
    for group in reversed(plan.groups()):
        steps, updates = _replay(plan, chunks, inputs, group, snapshots)
        batched = GroupGradient(steps, d_reads[group.start : group.stop]) if is_batched else None
        for index in reversed(group):
            offset, d_chunk_start = index - group.start, d_weights if index else d_start
            if batched:
                batched.step_back_(offset, d_weights, d_momentum, d_chunk_start)
            else:
                chunk, start, weights, momentum = steps.pop()
                factors = updates.pop(offset, None) or updates_of(chunk, start)
                gradient = ChunkGradient(chunk, factors, weights, momentum)
                gradient.write(d_weights, d_momentum)
                gradient.read(d_reads[index], d_weights, d_momentum)
                gradient.updates(start, d_chunk_start)
                d_chunks.append(Chunk(**gradient.d_fields))
            if index and index in plan.last_chunks:
                _move_(plan.last == index, d_start, d_weights)
            if index in plan.reset_chunks:
                _move_(plan.resets[index], d_weights, d_initial)
                for d_s in d_momentum:
                    d_s.masked_fill_(plan.resets[index, :, None, None], 0)
        if batched:
            d_chunks += batched.d_chunks()
    d_fields = [torch.stack(field[::-1]) for field in zip(*d_chunks, strict=True)]
    return _Inputs(Chunk(*d_fields), d_carry, d_initial)


def _replay(
    plan: Plan, chunks: Sequence[Chunk], inputs: _Inputs, group: range, snapshots: list[_Snapshot]
) -> tuple[list[Step], dict[int, Factors]]:
    """Recomputes a group's steps from the snapshots. Also returns the updates it computed, by offset."""
    steps: list[Step] = []
    updates = {}
    weights: Weights
    momentum: Weights
    for index in group:
        if index % plan.stride:
            chunk, start, weights, momentum = steps[-1]
            updates[len(steps) - 1] = factors = updates_of(chunk, start)
            weights, momentum = write_chunk(chunk, layers_of(factors, weights, momentum))
            _reset_(plan, index, weights, momentum, inputs.initial)
        else:
            weights, momentum = snapshots[index // plan.stride]
        start = weights if index else inputs.carry.start
        steps.append(Step(chunks[index], start, weights, momentum))
    return steps, updates


def _move_(rows: Bool[Tensor, "B"], source: Weights, target: Weights) -> None:
    """Adds these rows of `source` to `target`, and clears them in `source`."""
    for one, other in zip(source, target, strict=True):
        other.addcmul_(rows[:, None, None].to(one.dtype), one)
        one.masked_fill_(rows[:, None, None], 0)


def _unbind(chunks: Chunk) -> list[Chunk]:
    return [Chunk(*fields) for fields in zip(*(x.unbind() for x in chunks), strict=True)]


def _flatten(parts: Sequence[Weights]) -> list[Tensor]:
    return [layer for layers in parts for layer in layers]


def _unflatten(flat: Sequence[Tensor]) -> _Inputs:
    weights, momentum, start, initial = _split(flat[_FIELDS:], 4)
    return _Inputs(Chunk(*flat[:_FIELDS]), Carry(weights, momentum, start), initial)


def _snapshots(first: Carry, flat: Sequence[Tensor]) -> list[_Snapshot]:
    """Chunk 0's snapshot, which is among the inputs, and those that the forward pass saved."""
    layers = [*first.weights, *first.momentum, *flat]
    count = len(layers) // (2 * len(first.weights))
    return [_Snapshot(*_split(saved, 2)) for saved in _split(layers, count)]


def _split(layers: Sequence[Tensor], parts: int) -> list[Weights]:
    size = len(layers) // parts
    return [list(layers[first : first + size]) for first in range(0, len(layers), size)]
