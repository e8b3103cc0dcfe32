"""A fixed number of slots that stand in for attention over the prompt."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from torch_impl._masks import as_mask
from torch_impl._sums import wide_dtype
from torch_impl.memory._network import unit, widen, without_autocast
from twinspec.checks import check_integer
from twinspec.memory import SHARPNESS, SLOTS, ReaderOutput, Slots, check_prompt, check_queries


class SlotReader(nn.Module):
    """Pools a prompt's attention keys and values into a fixed number of slots, and reads them by content.

    Of `n` observed tokens, the one of rank `r` goes to slot `floor(r * slots / n)`. A slot holds the mean
    key and the mean value of its tokens. Over the filled slots, a query reads

        softmax((1 + softplus(sharpness)) * cosine(query, slot keys)) @ slot values

    where `sharpness` is learned for each query head, and starts at 4. Several query heads may share a
    key head, as in grouped-query attention.

    Args:
        heads: The number of query heads.
        slots: The number of slots.

    Examples:
        Four tokens go into two slots. The first query is as similar to one slot as to the other, and the
        second matches the first slot.

        >>> import torch
        >>> from torch_impl.memory import SlotReader
        >>> keys = torch.tensor([[[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]]])
        >>> values = torch.tensor([[[[1.0], [3.0], [5.0], [7.0]]]])
        >>> queries = torch.tensor([[[[1.0, 1.0], [1.0, 0.0]]]])
        >>> reader, observed = SlotReader(slots=2), torch.ones((1, 4))
        >>> slots = reader.write(keys, values, observed)
        >>> slots.values.flatten().tolist()
        [2.0, 6.0]
        >>> [round(x, 2) for x in reader.read(queries, slots).flatten().tolist()]
        [4.0, 2.03]

        Attention over the four tokens gives 4.0 and 3.32, which the loss compares with those reads.

        >>> round(reader(queries, keys, values, observed, torch.ones((1, 2))).loss.item(), 2)
        0.84

    References:
        Graves et al., [Hybrid computing using a neural network with dynamic external
        memory](https://www.nature.com/articles/nature20101), 2016
    """

    def __init__(self, heads: int = 1, slots: int = SLOTS) -> None:
        super().__init__()
        check_integer("heads", heads, 1)
        check_integer("slots", slots, 1)
        self.slots = slots
        self.sharpness = nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets `sharpness` to its initial value.

        Examples:
            >>> from torch_impl.memory import SlotReader
            >>> reader = SlotReader(heads=2)
            >>> reader.reset_parameters()
            >>> reader.sharpness.tolist()
            [4.0, 4.0]
        """
        nn.init.constant_(self.sharpness, SHARPNESS)

    def write(
        self,
        keys: Float[Tensor, "B kv_heads T Dk"],
        values: Float[Tensor, "B kv_heads T Dv"],
        observed: Shaped[Tensor, "B T"],
    ) -> Slots[Tensor]:
        """Pools the observed tokens into the slots.

        Args:
            keys: The prompt's keys, `[B, kv_heads, T, Dk]`.
            values: The prompt's values, `[B, kv_heads, T, Dv]`.
            observed: `[B, T]`, 1 for the prompt's tokens. The others may hold anything.

        Returns:
            The `Slots`, in at least float32. With fewer tokens than slots, some stay empty.
        """
        check_prompt(keys, values, observed)
        observed = as_mask("observed", observed)
        scaled_ranks = (observed.cumsum(1) - 1) * self.slots
        slot = scaled_ranks // observed.sum(1, keepdim=True).clamp(min=1)
        members = slot[:, None] == torch.arange(self.slots, device=keys.device)[:, None]
        members = members & observed[:, None]
        pooling = members.to(wide_dtype(keys.dtype)) / members.sum(-1, keepdim=True).clamp(min=1)
        with without_autocast(keys):
            keys, values = (
                pooling[:, None] @ _masked(x, observed).to(pooling.dtype) for x in (keys, values)
            )
        return Slots(keys, values, members.any(-1))

    def read(
        self, queries: Float[Tensor, "B heads Q Dk"], slots: Slots[Tensor]
    ) -> Float[Tensor, "B heads Q Dv"]:
        """Reads the slots by cosine similarity.

        Args:
            queries: `[B, heads, Q, Dk]`, where `heads` is a multiple of `kv_heads`.
            slots: What `write` returned.

        Returns:
            `[B, heads, Q, Dv]` in the dtype of `queries`. It is 0 for an example without a filled slot.
        """
        check_queries(queries, slots.keys, len(self.sharpness))
        sharpness = 1 - F.logsigmoid(-widen(self.sharpness))  # `1 + softplus`, with no threshold
        with without_autocast(queries):
            scaled = sharpness[:, None, None] * unit(widen(queries))
            scaled = scaled.to(slots.keys.dtype)
            return _attend(scaled, unit(slots.keys), slots.values, slots.filled).to(queries.dtype)

    def forward(
        self,
        queries: Float[Tensor, "B heads Q Dk"],
        keys: Float[Tensor, "B kv_heads T Dk"],
        values: Float[Tensor, "B kv_heads T Dv"],
        observed: Shaped[Tensor, "B T"],
        answers: Shaped[Tensor, "B Q"],
    ) -> ReaderOutput[Tensor]:
        """Computes the mean squared error between reading the slots and attending to the whole prompt.

        The target is `softmax(queries @ keys^T / sqrt(Dk)) @ values` over the observed tokens, and gets no
        gradient.

        Args:
            queries: `[B, heads, Q, Dk]`, where `heads` is a multiple of `kv_heads`.
            keys: The prompt's keys, `[B, kv_heads, T, Dk]`.
            values: The prompt's values, `[B, kv_heads, T, Dv]`.
            observed: `[B, T]`, 1 for the prompt's tokens. The others may hold anything.
            answers: `[B, Q]`, 1 for the queries that count in the loss. The others may hold anything.

        Returns:
            A `ReaderOutput`, with the loss and each example's error.
        """
        slots = self.write(keys, values, observed)
        check_queries(queries, keys, len(self.sharpness), answers)
        observed = as_mask("observed", observed)
        answers = as_mask("answers", answers) & observed.any(1, keepdim=True)
        queries = _masked(queries, answers).to(slots.keys.dtype)
        with torch.no_grad(), without_autocast(queries):
            keys, values = (_masked(x, observed).to(queries.dtype) for x in (keys, values))
            target = _attend(queries / math.sqrt(queries.shape[-1]), keys, values, observed)
        per_answer = (self.read(queries, slots) - target).square().mean((1, 3)) * answers
        per_example = per_answer.sum(1) / answers.sum(1).clamp(min=1)
        return ReaderOutput(per_example.sum() / answers.any(1).sum().clamp(min=1), per_example)


def _masked(
    x: Float[Tensor, "B heads T D"], mask: Bool[Tensor, "B T"]
) -> Float[Tensor, "B heads T D"]:
    return torch.where(mask[:, None, :, None], x, 0)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, allowed: Bool[Tensor, "B T"]) -> Tensor:
    """Softmax attention. A row that allows no position attends to all, whose values are then 0."""
    allowed = allowed | ~allowed.any(1, keepdim=True)
    grouped = queries.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
    scores = torch.where(allowed[:, None, None], grouped @ keys.mT, -torch.inf)
    return (scores.softmax(-1) @ values).reshape(*queries.shape[:3], values.shape[-1])
