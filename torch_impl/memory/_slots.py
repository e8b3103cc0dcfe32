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
    """Content-based reading, as in the differentiable neural computer (Graves et al., 2016).

    Of `n` observed tokens, number `r` goes to slot `floor(r * slots / n)`, which holds its tokens' mean
    key and value. A query reads `softmax(sharpness * cosine(query, keys))` of the values, where each
    head's sharpness is `1 + softplus(parameter)`. Several query heads may share a key head.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 10, 4)
        >>> prompt = torch.arange(10)[None] < 7
        >>> SlotReader(heads=2, slots=4)(q, k, v, prompt, ~prompt).loss.shape
        torch.Size([])
    """

    def __init__(self, heads: int = 1, slots: int = SLOTS) -> None:
        super().__init__()
        check_integer("heads", heads, 1)
        check_integer("slots", slots, 1)
        self.slots = slots
        self.sharpness = nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.sharpness, SHARPNESS)

    def write(
        self,
        keys: Float[Tensor, "B kv_heads T Dk"],
        values: Float[Tensor, "B kv_heads T Dv"],
        observed: Shaped[Tensor, "B T"],
    ) -> Slots[Tensor]:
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
        """0 where no slot is filled."""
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
        """The mean squared error of the answers' reads, against detached attention over the prompt."""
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
