"""Three rules for storing the same keys, each of which reads a vector for the last hidden state."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import GAIN, Arrays, write_linear
from torch_impl.memory._network import unit
from torch_impl.memory._packing import pick

_SHARPNESS, _THRESHOLD = 10.0, 0.25  # first values, for the cosine of a query and a slot's key


class Pairs(NamedTuple):
    """A source's tokens, each with the next one.

    Attributes:
        values: The next token's normalised output embedding.
        rates: How much each pair is worth storing, from 0 to 1; 0 where it is masked.
        descent: Takes what is added to the last hidden state to the negative gradient of the source's
            own language-model loss there, in the units of `values`.
    """

    keys: Float[Tensor, "B T dim"]
    values: Float[Tensor, "B T D"]
    rates: Float[Tensor, "B T"]
    mask: Bool[Tensor, "B T"]
    descent: Callable[[Float[Tensor, "B T D"]], Float[Tensor, "B T D"]]


class Store(nn.Module):
    def __init__(self, width: int, settings: AttachSettings) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(width))

    def write(self, pairs: Pairs, held: Arrays | None) -> Arrays:
        raise NotImplementedError

    def read(self, queries: Float[Tensor, "B T dim"], held: Arrays) -> Float[Tensor, "B T D"]:
        raise NotImplementedError

    def gated(self, read: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
        return GAIN * self.gate * read


class NeuralStore(Store):
    """One matrix, written by the delta rule."""

    def write(self, pairs: Pairs, held: Arrays | None) -> Arrays:
        return write_linear(pairs.keys, pairs.values, pairs.rates, pairs.mask, held)

    def read(self, queries: Float[Tensor, "B T dim"], held: Arrays) -> Float[Tensor, "B T D"]:
        return queries @ held["weights"]


class SlotStore(Store):
    """The pairs of the highest rates, oldest first, read by cosine (Graves et al., 2016)."""

    def __init__(self, width: int, settings: AttachSettings) -> None:
        super().__init__(width, settings)
        self._slots = settings.slots
        self.sharpness = nn.Parameter(torch.zeros(1))
        self.threshold = nn.Parameter(torch.full((1,), _THRESHOLD))

    def write(self, pairs: Pairs, held: Arrays | None) -> Arrays:
        new = {"keys": pairs.keys, "values": pairs.values, "rates": pairs.rates}
        old = held or {
            name: x.new_zeros(len(x), self._slots, *x.shape[2:]) for name, x in new.items()
        }
        both = {name: torch.cat([old[name], x], 1) for name, x in new.items()}
        order = both["rates"].flip(1).argsort(dim=1, descending=True, stable=True)
        kept = (order.shape[1] - 1 - order[:, : self._slots]).sort(1).values  # of equals, the newer
        return {name: pick(x, kept, both["rates"].gather(1, kept) > 0) for name, x in both.items()}

    def read(self, queries: Float[Tensor, "B T dim"], held: Arrays) -> Float[Tensor, "B T D"]:
        """A later slot hides an earlier one with the same key. Below the threshold, it reads 0."""
        keys, rates = held["keys"], held["rates"]
        hiding = (keys @ keys.mT).clamp(0, 1).pow(4).triu(1) * rates[:, None]
        priors = rates.clamp(min=1e-30).log() + (-0.99 * hiding).log1p().sum(2)
        sharpness = _SHARPNESS * (GAIN / 4 * self.sharpness).exp()
        scores = sharpness * (queries @ keys.mT - self.threshold) + priors[:, None]
        return F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ held["values"]


class AdapterStore(Store):
    """`unit(key @ down) @ up`, where `up` takes one step down the source's own loss.

    The step is divided by the moments of all inputs so far, as in recursive least squares. A plain
    one would grow with the source's length.
    """

    def __init__(self, width: int, settings: AttachSettings) -> None:
        super().__init__(width, settings)
        self.down = nn.Parameter(torch.randn(settings.dim, settings.rank) / 2)

    def write(self, pairs: Pairs, held: Arrays | None) -> Arrays:
        inputs = self._inputs(pairs.keys)
        rows, _, rank = inputs.shape
        held = held or {
            "up": inputs.new_zeros(rows, rank, pairs.values.shape[-1]),
            "moments": torch.eye(rank).to(inputs).expand(rows, -1, -1),
        }
        weighted = (inputs * pairs.rates[..., None]).mT
        moments = held["moments"] + weighted @ inputs
        descent = weighted @ pairs.descent(self.gated(inputs @ held["up"]))
        return {"up": held["up"] + torch.linalg.solve(moments, descent), "moments": moments}

    def read(self, queries: Float[Tensor, "B T dim"], held: Arrays) -> Float[Tensor, "B T D"]:
        return self._inputs(queries) @ held["up"]

    def _inputs(self, keys: Float[Tensor, "B T dim"]) -> Float[Tensor, "B T rank"]:
        return unit(keys @ self.down.to(keys.dtype))


STORES: dict[str, type[Store]] = {
    "neural": NeuralStore,
    "slots": SlotStore,
    "adapter": AdapterStore,
}
