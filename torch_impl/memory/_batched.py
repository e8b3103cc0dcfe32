"""A group of chunks on an accelerator, where each operation costs a kernel launch.

Only the writes are sequential. The reads, and every part of the backward pass that no other chunk
depends on, run on all of the group's chunks at once, concatenated along the batch axis.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._chunk import Chunk, Damping, layers_of, read_chunk, updates_of
from torch_impl.memory._chunk_derivative import ChunkGradient
from torch_impl.memory._network import Activation, Factors, Weights


class Step(NamedTuple):
    """A chunk, with the memory that it is applied to."""

    chunk: Chunk
    start: Weights  # where its gradients are taken
    weights: Weights  # `W_0`
    momentum: Weights  # `S_0`


def read_group(steps: Sequence[Step], damping: Damping) -> list[Float[Tensor, "B C Dv"]]:
    """Each chunk's reads."""
    chunk, start, weights, momentum = _concatenate(steps)
    reads = read_chunk(
        chunk, layers_of(damping(updates_of(chunk, start), chunk), weights, momentum)
    )
    return list(reads.chunk(len(steps)))


class GroupGradient:
    """A group's backward pass. Call `step_back_` for each chunk, last to first, and then `d_chunks`."""

    def __init__(self, steps: Sequence[Step], d_reads: Sequence[Tensor]) -> None:
        self._steps = steps
        chunk, start, weights, momentum = _concatenate(steps)
        updates, depth = updates_of(chunk, start), len(weights)
        self._batched = batched = ChunkGradient(chunk, updates, weights, momentum)
        d_memory = [torch.zeros_like(x) for x in (*weights, *momentum)]
        batched.read(torch.cat(list(d_reads)), d_memory[:depth], d_memory[depth:])
        self._from_reads = _split([*d_memory, *batched.d_inputs, *batched.d_errors], len(steps))
        self._updates = list(_split_factors(updates, len(steps)))
        # The gradients of each chunk's `W_last` and `S_last`, which `d_chunks` needs.
        self._d_last = [torch.empty_like(x) for x in d_memory]
        self._d_last_by_chunk = _split(self._d_last, len(steps))
        self._d_tokens: list[dict[str, Tensor]] = []

    def step_back_(
        self, offset: int, d_weights: Weights, d_momentum: Weights, d_start: Weights
    ) -> None:
        """The sequential part, for the chunk at `offset` in the group. It updates the gradients."""
        chunk, start, weights, momentum = self._steps[offset]
        gradient = ChunkGradient(chunk, self._updates[offset], weights, momentum)
        torch._foreach_copy_(self._d_last_by_chunk[offset], [*d_weights, *d_momentum])
        gradient.write(d_weights, d_momentum, coefficients=False)
        totals = [*d_weights, *d_momentum, *gradient.d_inputs, *gradient.d_errors]
        torch._foreach_add_(totals, self._from_reads[offset])
        gradient.updates(start, d_start)
        self._d_tokens.append(gradient.d_fields)

    def d_chunks(self) -> list[Chunk]:
        """The gradients of each chunk's fields, last chunk first."""
        depth = len(self._d_last) // 2
        self._batched.write_coefficients(self._d_last[:depth], self._d_last[depth:])
        d_fields = self._batched.d_fields
        by_chunk = _split(list(d_fields.values()), len(self._steps))[::-1]
        return [
            Chunk(**d_tokens, **dict(zip(d_fields, d_others, strict=True)))
            for d_tokens, d_others in zip(self._d_tokens, by_chunk, strict=True)
        ]


def _concatenate(steps: Sequence[Step]) -> Step:
    def cat(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    chunks, starts, weights, momentum = zip(*steps, strict=True)
    all_weights = cat(weights)
    is_aligned = all(step.start is step.weights for step in steps)
    return Step(
        Chunk(*cat(chunks)), all_weights if is_aligned else cat(starts), all_weights, cat(momentum)
    )


def _split(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """For each of `count` chunks, its rows of each tensor."""
    return [list(row) for row in zip(*(x.chunk(count) for x in tensors), strict=True)]


def _split_factors(updates: Factors, count: int) -> Iterator[Factors]:
    inputs, errors = _split(updates.inputs, count), _split(updates.errors, count)
    by_layer = [_split(activation, count) for activation in updates.activations]
    for offset, output in enumerate(updates.output.chunk(count)):
        activations = [Activation(*layer[offset]) for layer in by_layer]
        yield Factors(inputs[offset], errors[offset], output, activations)
