"""A run of chunks on an accelerator, where each operation is a launch.

Only the writes must go in turn. The reads, and all of the backward pass that no other chunk waits
for, take the chunks side by side along the batch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._chunk import Chunk, read_chunk, updates_of
from torch_impl.memory._chunk_derivative import ChunkGradient
from torch_impl.memory._network import Factors, Weights


class Step(NamedTuple):
    """A chunk, with the weights that its updates are taken at, and those that it begins with."""

    chunk: Chunk
    start: Weights
    weights: Weights
    momentum: Weights


def read_all(steps: Sequence[Step]) -> list[Float[Tensor, "B C Dv"]]:
    chunk, start, weights, momentum = _joined(steps)
    return list(read_chunk(chunk, updates_of(chunk, start), weights, momentum).chunk(len(steps)))


class RunGradient:
    """Call `step_back_` for each chunk from the last, and then `fields`."""

    def __init__(self, steps: Sequence[Step], d_reads: Sequence[Tensor]) -> None:
        self._steps, (chunk, start, weights, momentum) = steps, _joined(steps)
        updates = updates_of(chunk, start)
        self._all = ChunkGradient(chunk, updates, weights, momentum)
        by_reads = [torch.zeros_like(x) for x in (*weights, *momentum)]
        self._all.read(torch.cat(list(d_reads)), by_reads[: len(weights)], by_reads[len(weights) :])
        self._by_reads = _apart([*by_reads, *self._all.d_inputs, *self._all.d_errors], len(steps))
        self._updates = list(_each_of(updates, len(steps)))
        # The gradients in each chunk's next `W` and `S`, from which `fields` finishes its write.
        self._d_next = [torch.empty_like(x) for x in by_reads]
        self._d_next_apart = _apart(self._d_next, len(steps))
        self._d_tokens: list[dict[str, Tensor]] = []

    def step_back_(
        self, at: int, d_weights: Weights, d_momentum: Weights, d_start: Weights
    ) -> None:
        chunk, start, weights, momentum = self._steps[at]
        gradient = ChunkGradient(chunk, self._updates[at], weights, momentum)
        torch._foreach_copy_(self._d_next_apart[at], [*d_weights, *d_momentum])
        gradient.write(d_weights, d_momentum, coefficients=False)
        totals = [*d_weights, *d_momentum, *gradient.d_inputs, *gradient.d_errors]
        torch._foreach_add_(totals, self._by_reads[at])
        gradient.updates(start, d_start)
        self._d_tokens.append(gradient.d_fields)

    def fields(self) -> list[Chunk]:
        """The gradients in each chunk's, from the last chunk."""
        depth = len(self._d_next) // 2
        self._all.write_coefficients(self._d_next[:depth], self._d_next[depth:])
        names = list(self._all.d_fields)
        rest = _apart(list(self._all.d_fields.values()), len(self._steps))[::-1]
        pairs = zip(self._d_tokens, rest, strict=True)
        return [Chunk(**own, **dict(zip(names, others, strict=True))) for own, others in pairs]


def _joined(steps: Sequence[Step]) -> Step:
    def join(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    chunks, starts, weights, momentum = zip(*steps, strict=True)
    joined = join(weights)
    is_alike = all(one is other for one, other in zip(starts, weights, strict=True))
    return Step(Chunk(*join(chunks)), joined if is_alike else join(starts), joined, join(momentum))


def _apart(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """For each chunk, its rows of each tensor."""
    return [list(row) for row in zip(*(x.chunk(count) for x in tensors), strict=True)]


def _each_of(updates: Factors, count: int) -> Iterator[Factors]:
    inputs, errors = _apart(updates.inputs, count), _apart(updates.errors, count)
    hidden = [_apart(layer, count) for layer in updates.hidden]
    for at, output in enumerate(updates.output.chunk(count)):
        yield Factors(inputs[at], errors[at], output, [tuple(layer[at]) for layer in hidden])
