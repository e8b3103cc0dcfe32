"""The chunks in turn, and a backward pass that keeps no more than their weights."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torch_impl.devices import on_accelerator
from torch_impl.memory._batched import RunGradient, Step, read_all
from torch_impl.memory._chunk import Chunk, read_chunk, updates_of, write_chunk
from torch_impl.memory._chunk_derivative import ChunkGradient
from torch_impl.memory._network import Factors, Weights, without_autocast

_FIELDS = len(Chunk._fields)
_BATCHED_CHUNKS = 32  # each takes about eight more copies of the weights meanwhile


class Plan(NamedTuple):
    """What the sweep does at which chunk.

    Attributes:
        fresh: Where a row's chunk starts from the initial weights.
        last: The chunk that each row ends in.
        restarts: Every chunk that is fresh in some row, and perhaps others.
        ends: Every chunk in `last`, and perhaps others.
        stride: Every so many chunks' weights are kept for the backward pass.
        in_place: Whether the tokens are known to lie in their chunks already.
    """

    fresh: Bool[Tensor, "chunks B"]
    last: Int[Tensor, "B"]
    restarts: Collection[int]
    ends: Collection[int]
    stride: int
    in_place: bool = False

    def groups(self) -> list[range]:
        """The chunks that are gone through together."""
        size = _BATCHED_CHUNKS if self.is_batched and self.stride == 1 else self.stride
        chunks = range(len(self.fresh))
        return [chunks[at : at + size] for at in chunks[::size]]

    @property
    def is_batched(self) -> bool:
        return (
            not torch.compiler.is_compiling()
            and on_accelerator(self.fresh)
            and self.fresh.numel() > 0
        )


class Carry(NamedTuple):
    """`start` comes in as chunk 0's starting weights, and leaves as those of each row's last chunk."""

    weights: Weights
    momentum: Weights
    start: Weights


def needs_autograd(*inputs: Tensor) -> bool:
    """Whether something other than a plain backward pass will differentiate these, or nothing."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    is_dual = any(forward_ad.unpack_dual(x).tangent is not None for x in inputs)
    return is_dual or not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))


def sweep(
    plan: Plan, fields: Sequence[Tensor], carry: Carry, initial: Weights, *, by_hand: bool
) -> tuple[Float[Tensor, "B chunks*width Dv"], Carry]:
    """`fields` are those of a `Chunk`, with the chunks along a new first axis."""
    flat = *fields, *carry.weights, *carry.momentum, *carry.start, *initial
    if by_hand:
        reads, *layers = _Sweep.apply(plan, *flat)  # type: ignore[no-untyped-call]
    else:
        reads, *layers = _forward(plan, flat, recompute=torch.compiler.is_compiling())[0]
    return reads, Carry(*_split(layers, 3))


def select(rows: Bool[Tensor, "B"], chosen: Weights, others: Weights) -> list[Tensor]:
    return [torch.where(rows[:, None, None], a, b) for a, b in zip(chosen, others, strict=True)]


def _forward(
    plan: Plan, flat: Sequence[Tensor], *, recompute: bool = False, keep: bool = False
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """The results, and with `keep` the weights and momentum at each `stride`-th chunk but the first."""
    chunks, carry, initial = _unflatten(flat)
    run: Any = _run_group
    if recompute and plan.stride > 1:
        run = functools.partial(checkpoint, _run_group, use_reentrant=False)
    reads: list[Tensor] = []
    kept: list[Tensor] = []
    for group in plan.groups():
        own = chunks[group.start : group.stop]
        more, carry = run(plan, group, own, carry, initial, kept if keep else None)
        reads += more
    return (torch.cat(reads, 1), *carry.weights, *carry.momentum, *carry.start), kept


def _run_group(
    plan: Plan,
    group: range,
    chunks: Sequence[Chunk],
    carry: Carry,
    initial: Weights,
    kept: list[Tensor] | None,
) -> tuple[list[Tensor], Carry]:
    reads, steps, (weights, momentum, start) = [], [], carry
    is_batched = plan.is_batched
    for index, chunk in zip(group, chunks, strict=True):
        if kept is not None and index and index % plan.stride == 0:
            kept += [*weights, *momentum]
        step = Step(chunk, weights if index else start, weights, momentum)
        updates = updates_of(chunk, step.start)
        if index and index in plan.ends:
            start = select(plan.last == index, weights, start)
        if is_batched:
            steps.append(step)
        else:
            reads.append(read_chunk(chunk, updates, weights, momentum))
        weights, momentum = write_chunk(chunk, updates, weights, momentum)
        _restart_(plan, index + 1, weights, momentum, initial)
    return read_all(steps) if steps else reads, Carry(weights, momentum, start)


def _restart_(
    plan: Plan, index: int, weights: Weights, momentum: Weights, initial: Weights
) -> None:
    """In the rows whose chunk `index` is fresh. Whatever they held is gone, NaN included."""
    if index in plan.restarts:
        fresh = plan.fresh[index, :, None, None]
        for w, s, first in zip(weights, momentum, initial, strict=True):
            w.masked_fill_(fresh, 0).addcmul_(fresh.to(w.dtype), first)
            s.masked_fill_(fresh, 0)


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *flat: Tensor) -> tuple[Tensor, ...]:
        results, kept = _forward(plan, flat, keep=True)
        ctx.plan, ctx.inputs = plan, len(flat)
        ctx.save_for_backward(*flat, *kept)
        ctx.set_materialize_grads(False)
        ctx.reads_shape = results[0].shape
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        flat, kept = saved[: ctx.inputs], saved[ctx.inputs :]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(flat))
        # Made from all that came in, so that they are batched if any of it is.
        zero = torch.stack([grad.sum() for grad in given]).new_zeros(())
        shapes = [ctx.reads_shape, *(x.shape for x in flat[_FIELDS:])]
        filled = [
            zero.new_zeros(shape) if grad is None else grad + zero
            for grad, shape in zip(grads, shapes, strict=False)
        ]
        with without_autocast(zero):
            if not torch.is_grad_enabled():
                return None, *_backward(ctx.plan, flat, kept, filled)
            return None, *_backward_by_autograd(ctx.plan, flat, filled)


def _backward_by_autograd(
    plan: Plan, flat: Sequence[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """For a second derivative. Through views, so that no input counts as a function of another."""
    views = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in flat]
    results, _ = _forward(plan, views)
    return torch.autograd.grad(results, views, grads, create_graph=True, allow_unused=True)


def _backward(
    plan: Plan, flat: Sequence[Tensor], kept: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """Works out each group's weights and updates again, and goes back through it. Overwrites `grads`."""
    chunks, carry, initial = _unflatten(flat)
    layers = [*carry.weights, *carry.momentum, *kept]
    before = _split(layers, len(layers) // len(carry.weights))
    d_reads = grads[0].chunk(len(chunks), 1)
    d_weights, d_momentum, d_start = _split(grads[1:], 3)
    d_initial = [torch.zeros_like(x) for x in d_weights]
    d_chunks = []
    # Foreach operators take no gradients that `vmap` has batched, as for a vectorized Jacobian.
    is_batched = plan.is_batched and torch._C._has_storage(grads[0])
    for group in reversed(plan.groups()):
        steps, updates = _replay(plan, group, chunks, before, carry.start, initial)
        run = RunGradient(steps, d_reads[group.start : group.stop]) if is_batched else None
        for index in reversed(group):
            at, d_own_start = index - group.start, d_weights if index else d_start
            if run:
                run.step_back_(at, d_weights, d_momentum, d_own_start)
            else:
                chunk, start, weights, momentum = steps.pop()
                factors = updates.pop(at, None) or updates_of(chunk, start)
                gradient = ChunkGradient(chunk, factors, weights, momentum)
                gradient.write(d_weights, d_momentum)
                gradient.read(d_reads[index], d_weights, d_momentum)
                gradient.updates(start, d_own_start)
                d_chunks.append(Chunk(**gradient.d_fields))
            if index and index in plan.ends:
                _move_(plan.last == index, d_start, d_weights)
            if index in plan.restarts:
                _move_(plan.fresh[index], d_weights, d_initial)
                for d_s in d_momentum:
                    d_s.masked_fill_(plan.fresh[index, :, None, None], 0)
        d_chunks += run.fields() if run else []
    d_fields = [torch.stack(field[::-1]) for field in zip(*d_chunks, strict=True)]
    return [*d_fields, *d_weights, *d_momentum, *d_start, *d_initial]


def _replay(
    plan: Plan,
    group: range,
    chunks: Sequence[Chunk],
    kept: list[Weights],
    start: Weights,
    initial: Weights,
) -> tuple[list[Step], dict[int, Factors]]:
    """A group's steps, from the kept weights and momentum; and the updates that this took, by place."""
    steps: list[Step] = []
    updates = {}
    for index in group:
        if index % plan.stride:
            last = steps[-1]
            updates[len(steps) - 1] = factors = updates_of(last.chunk, last.start)
            weights, momentum = write_chunk(last.chunk, factors, last.weights, last.momentum)
            _restart_(plan, index, weights, momentum, initial)
        else:
            at = 2 * (index // plan.stride)
            weights, momentum = list(kept[at]), list(kept[at + 1])
        steps.append(Step(chunks[index], weights if index else start, weights, momentum))
    return steps, updates


def _move_(rows: Bool[Tensor, "B"], source: Weights, target: Weights) -> None:
    """Adds these rows of `source` to `target`, and clears them."""
    for one, other in zip(source, target, strict=True):
        other.addcmul_(rows[:, None, None].to(one.dtype), one)
        one.masked_fill_(rows[:, None, None], 0)


def _unflatten(flat: Sequence[Tensor]) -> tuple[list[Chunk], Carry, Weights]:
    chunks = [Chunk(*one) for one in zip(*(x.unbind() for x in flat[:_FIELDS]), strict=True)]
    weights, momentum, start, initial = _split(flat[_FIELDS:], 4)
    return chunks, Carry(weights, momentum, start), initial


def _split(layers: Sequence[Tensor], parts: int) -> list[Weights]:
    depth = len(layers) // parts
    return [list(layers[at : at + depth]) for at in range(0, len(layers), depth)]
