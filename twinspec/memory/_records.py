"""What the memories keep, and what their losses return."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

ArrayT = TypeVar("ArrayT")


class MemoryState(NamedTuple, Generic[ArrayT]):
    """One memory for each row. Every array's first axis is the rows.

    Attributes:
        weights: `W`, a `[B, d_in, d_out]` for each layer.
        momentum: `S`, in the same shapes.
        chunk_start: `W` as it was when the row's chunk began.
        position: How many tokens of that chunk the row has taken.
        chunk_size: That chunk's size; 0 before the first.
        recent: In a `NeuralMemory`, the last inputs to its convolution.
    """

    weights: list[ArrayT]
    momentum: list[ArrayT]
    chunk_start: list[ArrayT]
    position: ArrayT
    chunk_size: ArrayT
    recent: ArrayT | None = None

    def map(self, change: Callable[[Any], Any]) -> "MemoryState[Any]":
        """The state with `change` applied to every array: to detach it, move it, or pick rows."""
        weights, momentum, chunk_start = ([change(x) for x in layers] for layers in self[:3])
        recent = None if self.recent is None else change(self.recent)
        return MemoryState(
            weights, momentum, chunk_start, change(self.position), change(self.chunk_size), recent
        )


class WriteReadOutput(NamedTuple, Generic[ArrayT]):
    """The means are over the examples that have a pair, and 0 if there is none.

    Attributes:
        loss: The mean read error after the write.
        before: The same before the write, without gradient.
        after: `loss`, without gradient.
        pairs: How many pairs were written, over all examples and ports.
        state: The memories after the write.
        per_example: Each example's error after the write; 0 if it has no pair.
    """

    loss: ArrayT
    before: ArrayT
    after: ArrayT
    pairs: ArrayT
    state: MemoryState[ArrayT]
    per_example: ArrayT


class Slots(NamedTuple, Generic[ArrayT]):
    """`keys` and `values` are `[B, heads, slots, width]`, and `filled` is `[B, slots]`."""

    keys: ArrayT
    values: ArrayT
    filled: ArrayT


class ReaderOutput(NamedTuple, Generic[ArrayT]):
    """`loss` is the mean over the examples with a prompt and an answer. The others' entry is 0."""

    loss: ArrayT
    per_example: ArrayT


class PolicyOutput(NamedTuple, Generic[ArrayT]):
    """Means over the unmasked questions, and 0 if there is none. Only `loss` carries a gradient.

    Attributes:
        loss: The KL divergence of the policy from its target.
        regret: The likeliest action's NLL minus the lowest NLL.
        fixed_regret: For each action, the regret of always taking it.
        shares: For each action, how often it is the likeliest.
    """

    loss: ArrayT
    regret: ArrayT
    fixed_regret: ArrayT
    shares: ArrayT


class LowRank(NamedTuple, Generic[ArrayT]):
    """One layer's fast weights: `down` is `[B, d_in, rank]`, and `up` is `[B, rank, d_out]`."""

    down: ArrayT
    up: ArrayT
