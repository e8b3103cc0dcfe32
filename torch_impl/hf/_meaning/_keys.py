"""Keys that bind a subject to a relation, wherever in the last few tokens the two stand."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._stores import GAIN
from torch_impl.memory._network import unit, widen
from torch_impl.memory._packing import pick, unmasked_first

WINDOW = 16
_MATRIX_SIZE = 2  # so that the projections move more slowly than the gates


class Window:
    """Each of a line's last tokens, with the unmasked ones before it.

    A token's features are its input embedding and an early hidden state, side by side.
    """

    def __init__(
        self, line: Float[Tensor, "B N 2*D"], mask: Bool[Tensor, "B N"], last: int
    ) -> None:
        first = mask.sum(1, keepdim=True) - last
        ranks = first + torch.arange(1 - WINDOW, last, device=line.device)
        self._places = (mask.cumsum(1)[:, -last:] - 1 - first).clamp(min=0)
        found = ranks >= 0
        tokens = widen(pick(line, pick(unmasked_first(mask), ranks, found), found))
        self.embeddings, early = (normalized(x) for x in tokens.chunk(2, -1))
        self.features = (self.embeddings + early) / 2
        self.found = found.unfold(1, WINDOW, 1)

    def pool(self, shares: Float[Tensor, "B T WINDOW"]) -> Float[Tensor, "B T D"]:
        """A weighted sum of each window's embeddings."""
        length = shares.shape[1]
        total = torch.zeros_like(self.embeddings[:, :length])
        for at, share in enumerate(shares.unbind(2)):
            total = total.addcmul(share[..., None], self.embeddings[:, at : at + length])
        return total

    def likeness(self, x: Float[Tensor, "B T D"]) -> Float[Tensor, "B T"]:
        """The highest cosine between `x` and an embedding in its window."""
        x, embeddings = unit(x), unit(self.embeddings)
        cosines = [(x * embeddings[:, at : at + x.shape[1]]).sum(-1) for at in range(WINDOW)]
        return torch.stack(cosines).amax(0)

    def spread(self, x: Float[Tensor, "B T *rest"]) -> Float[Tensor, "B T *rest"]:
        """From the order of the windows, in which masked tokens come first, to that of the line."""
        return pick(x, self._places, self._places >= 0)


class Keys(nn.Module):
    """`unit((a A) * (1 + b B))`, where two small attention heads pick the embeddings `a` and `b`.

    A source states a fact just before its value, and a question may put its words anywhere. So writing
    and reading have heads of their own, and share `A` and `B`.
    """

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(2, 2, width))  # by use, then by head
        slopes = torch.tensor([[0.5, 1.0], [0.0, 0.1]])
        self.by_distance = nn.Parameter(slopes[..., None] * torch.arange(1 - WINDOW, 1) / GAIN)
        self.centres = nn.Parameter(torch.zeros(2, width))
        self.projections = nn.Parameter(torch.randn(2, width, dim) * _MATRIX_SIZE / width**0.5)

    def forward(self, window: Window, *, reading: bool) -> Float[Tensor, "B T dim"]:
        weights, biases, projections = (
            x.to(window.features.dtype)
            for x in (self.scores[int(reading)], self.by_distance[int(reading)], self.projections)
        )
        scores = (window.features @ weights.T).unfold(1, WINDOW, 1) + GAIN * biases
        shares = scores.masked_fill(~window.found[:, :, None], -1e9).softmax(-1)
        a, b = (
            (window.pool(head) - _MATRIX_SIZE * centre) @ matrix / _MATRIX_SIZE
            for head, centre, matrix in zip(
                shares.unbind(2), self.centres, projections, strict=True
            )
        )
        return unit(a * (1 + b))


def normalized(x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    return F.layer_norm(widen(x), x.shape[-1:])
