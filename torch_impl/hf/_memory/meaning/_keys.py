"""Keys that bind a subject to a relation, wherever the two occur in the last few tokens."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._memory.stores import GAIN
from torch_impl.memory._network import unit, widen
from torch_impl.memory._packing import pick, unmasked_first

WINDOW = 16
_PROJECTION_SCALE = 2  # stored larger, so that Adam changes the projections more slowly


class Window:
    """Sliding windows of `WINDOW` unmasked tokens, one for each of a sequence's last positions.

    `sequence` concatenates each token's input embedding with an early hidden state.
    """

    def __init__(
        self, sequence: Float[Tensor, "B N 2*D"], mask: Bool[Tensor, "B N"], length: int
    ) -> None:
        first = mask.sum(1, keepdim=True) - length
        ranks = first + torch.arange(1 - WINDOW, length, device=sequence.device)
        self._window_indices = (mask.cumsum(1)[:, -length:] - 1 - first).clamp(min=0)
        valid = ranks >= 0
        tokens = widen(pick(sequence, pick(unmasked_first(mask), ranks, valid), valid))
        self.embeddings, early = (normalized(x) for x in tokens.chunk(2, -1))
        self.features = (self.embeddings + early) / 2
        self.valid = valid.unfold(1, WINDOW, 1)

    def pool(self, attention: Float[Tensor, "B T WINDOW"]) -> Float[Tensor, "B T D"]:
        """Returns the attention-weighted sum of each window's embeddings."""
        length = attention.shape[1]
        total = torch.zeros_like(self.embeddings[:, :length])
        for offset, weight in enumerate(attention.unbind(2)):
            total = total.addcmul(weight[..., None], self.embeddings[:, offset : offset + length])
        return total

    def max_similarity(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T"]:
        """Returns the highest cosine similarity between `x` and an embedding in its window."""
        x, embeddings = unit(x), unit(self.embeddings)
        cosines = [
            (x * embeddings[:, offset : offset + x.shape[1]]).sum(-1) for offset in range(WINDOW)
        ]
        return torch.stack(cosines).amax(0)

    def to_sequence_order(self, x: Float[Tensor, "B T *rest"]) -> Float[Tensor, "B T *rest"]:
        """Reorders from window order, in which masked tokens come first, to sequence order."""
        return pick(x, self._window_indices, self._window_indices >= 0)


class Keys(nn.Module):
    """Computes `unit((a A) * (1 + b B))`, where two attention heads select the embeddings `a` and `b`.

    A source states the subject and relation just before the value, but a question may put them
    anywhere. So writing and reading have separate heads, and share the projections `A` and `B`.
    """

    def __init__(self, hidden_size: int, dim: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(2, 2, hidden_size))  # [write or read, head, D]
        slopes = torch.tensor([[0.5, 1.0], [0.0, 0.1]])
        self.by_distance = nn.Parameter(slopes[..., None] * torch.arange(1 - WINDOW, 1) / GAIN)
        self.centres = nn.Parameter(torch.zeros(2, hidden_size))
        self.projections = nn.Parameter(
            torch.randn(2, hidden_size, dim) * _PROJECTION_SCALE / hidden_size**0.5
        )

    def forward(self, window: Window, *, reading: bool) -> Float[Tensor, "B T dim"]:
        weights, biases, projections = (
            x.to(window.features.dtype)
            for x in (self.scores[int(reading)], self.by_distance[int(reading)], self.projections)
        )
        scores = (window.features @ weights.T).unfold(1, WINDOW, 1) + GAIN * biases
        attention = scores.masked_fill(~window.valid[:, :, None], -1e9).softmax(-1)
        a, b = (
            (window.pool(head) - _PROJECTION_SCALE * centre) @ matrix / _PROJECTION_SCALE
            for head, centre, matrix in zip(
                attention.unbind(2), self.centres, projections, strict=True
            )
        )
        return unit(a * (1 + b))


def normalized(x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    return F.layer_norm(widen(x), x.shape[-1:])
