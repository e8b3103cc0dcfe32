"""The memories' states, and what their losses return. The examples use PyTorch; JAX returns the same."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

ArrayT = TypeVar("ArrayT")

NO_SEGMENT = -(2**31)
"""The `segment_id` of a row of a state that has been given no id."""


class MemoryState(NamedTuple, Generic[ArrayT]):
    """The state of one neural memory for each row. The first axis of every array is the rows.

    Attributes:
        weights: `W`, one `[B, d_in, d_out]` for each layer.
        momentum: `S`, in the same shapes.
        chunk_start: `W` at the start of the row's current chunk, where its gradients are taken.
        position: `[B]`, the number of tokens written in that chunk so far.
        chunk_size: `[B]`, that chunk's size. It is 0 until a scan has run.
        recent: For a `NeuralMemory`, the last `conv_size - 1` inputs of its convolution. Otherwise `None`.
        segment_id: `[B]`, the id of the document that the row is in, or `NO_SEGMENT` if none was given.

    Examples:
        Five tokens fill one chunk of 4, and leave one token in the next.

        >>> import torch
        >>> from torch_impl.memory import init_state, memory_scan  # or jax_impl.memory
        >>> x, state = torch.ones(3, 5, 2), init_state([torch.zeros(3, 2, 2)])
        >>> _, state = memory_scan(x, x, x, state, lr=0.1, momentum=0.0, decay=0.0, chunk_size=4)
        >>> state.position.tolist()
        [1, 1, 1]
        >>> state.map(lambda array: array[:2]).position.tolist()
        [1, 1]
    """

    weights: list[ArrayT]
    momentum: list[ArrayT]
    chunk_start: list[ArrayT]
    position: ArrayT
    chunk_size: ArrayT
    recent: ArrayT | None = None
    segment_id: ArrayT | None = None

    def map(self, change: Callable[[Any], Any]) -> "MemoryState[Any]":
        """Applies a function to every array, for instance to detach the state, move it or select rows.

        Args:
            change: Takes an array and returns its replacement.

        Returns:
            A new `MemoryState`.
        """
        weights, momentum, chunk_start = ([change(x) for x in layers] for layers in self[:3])
        rest: Any = [None if x is None else change(x) for x in self[3:]]
        return MemoryState(weights, momentum, chunk_start, *rest)


class WriteReadOutput(NamedTuple, Generic[ArrayT]):
    """What `PortMemory.write_read_loss` returns.

    The means are over the examples that have a pair, and are 0 if there is none.

    Attributes:
        loss: The mean read error after the write.
        before: The mean read error before the write, without a gradient.
        after: `loss`, without a gradient.
        pairs: The number of pairs written, over all examples and ports.
        state: The memories after the write.
        per_example: `[B]`, each example's error after the write. It is 0 for one without a pair.

    Examples:
        The second example has no observed feature, so it does not count.

        >>> import torch
        >>> from torch_impl.memory import Port, PortMemory  # or jax_impl.memory
        >>> memory = PortMemory({"text": Port(4)}, dim=8)
        >>> observed = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 0]])
        >>> out = memory({"text": torch.eye(4).expand(2, 4, 4)}, {"text": observed})
        >>> int(out.pairs), out.per_example.tolist() == [out.loss.item(), 0.0]
        (3, True)
    """

    loss: ArrayT
    before: ArrayT
    after: ArrayT
    pairs: ArrayT
    state: MemoryState[ArrayT]
    per_example: ArrayT


class Slots(NamedTuple, Generic[ArrayT]):
    """A prompt that `SlotReader.write` has pooled.

    Attributes:
        keys: Each slot's mean key, `[B, kv_heads, slots, Dk]`.
        values: Each slot's mean value, `[B, kv_heads, slots, Dv]`.
        filled: `[B, slots]`, whether a slot holds a token. An empty slot's key and value are 0.

    Examples:
        Two tokens are spread over four slots.

        >>> import torch
        >>> from torch_impl.memory import SlotReader  # or jax_impl.memory
        >>> x = torch.tensor([[[[3.0], [5.0]]]])
        >>> slots = SlotReader(slots=4).write(x, x, torch.ones(1, 2))
        >>> slots.filled.tolist(), slots.values.flatten().tolist()
        ([[True, False, True, False]], [3.0, 0.0, 5.0, 0.0])
    """

    keys: ArrayT
    values: ArrayT
    filled: ArrayT


class ReaderOutput(NamedTuple, Generic[ArrayT]):
    """What calling a `SlotReader` returns.

    Attributes:
        loss: The mean error over the examples that have both a prompt and an answer, or 0 if none has.
        per_example: `[B]`, each example's mean squared error. It is 0 for the other examples.

    Examples:
        One slot reads the mean value, 2, while attention picks the value 4. The second example has no
        answer.

        >>> import torch
        >>> from torch_impl.memory import SlotReader  # or jax_impl.memory
        >>> queries, x = torch.full((2, 1, 1, 1), 10.0), torch.tensor([[0.0], [4.0]]).expand(2, 1, 2, 1)
        >>> out = SlotReader(slots=1)(queries, x, x, torch.ones(2, 2), torch.tensor([[1], [0]]))
        >>> out.loss.item(), out.per_example.tolist()
        (4.0, [4.0, 0.0])
    """

    loss: ArrayT
    per_example: ArrayT


class PolicyOutput(NamedTuple, Generic[ArrayT]):
    """What `policy_loss` returns.

    Each field is a mean over the unmasked questions, or 0 if there is none. Only `loss` has a gradient.

    Attributes:
        loss: The KL divergence `KL(target || policy)`.
        regret: The NLL of the policy's most likely action, minus the lowest NLL.
        fixed_regret: `[actions]`, the regret of always taking that action.
        shares: `[actions]`, the fraction of the questions for which that action is the most likely.

    Examples:
        Each action is the best for one question, and the policy picks it. No fixed choice does as well.

        >>> import torch
        >>> from torch_impl.memory import policy_loss  # or jax_impl.memory
        >>> out = policy_loss(torch.eye(2), nll=torch.tensor([[1.0, 5.0], [3.0, 1.0]]))
        >>> out.regret.item(), out.fixed_regret.tolist(), out.shares.tolist()
        (0.0, [1.0, 2.0], [0.5, 0.5])
    """

    loss: ArrayT
    regret: ArrayT
    fixed_regret: ArrayT
    shares: ArrayT


class LowRank(NamedTuple, Generic[ArrayT]):
    """One layer's fast weights in an `EpisodicAdapter`, which adds `x @ down @ up` to that layer.

    Attributes:
        down: `[B, d_in, rank]`.
        up: `[B, rank, d_out]`.

    Examples:
        >>> from torch_impl.memory import EpisodicAdapter  # or jax_impl.memory
        >>> down, up = EpisodicAdapter({"mlp": (6, 10)}, rank=2).init_weights(3)["mlp"]
        >>> tuple(down.shape), tuple(up.shape)
        ((3, 6, 2), (3, 2, 10))
    """

    down: ArrayT
    up: ArrayT
