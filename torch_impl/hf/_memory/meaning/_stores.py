"""Three write rules for the same keys. Each store reads a vector to add to the last hidden state."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import GAIN, Arrays, write_linear
from torch_impl.memory._network import unit
from torch_impl.memory._packing import pick

_SHARPNESS, _THRESHOLD = 10.0, 0.25  # initial values, applied to the cosine of query and key


class KeyValuePairs(NamedTuple):
    """One pair for each token of a source: a key for its context, and a value for the next token.

    Attributes:
        values: The next token's normalised output embedding.
        rates: The learned write strength of each pair, from 0 to 1. It is 0 for padding.
        negative_gradient: Maps an offset of the last hidden states to the negative gradient of the
            source's language-model loss at that point, in the units of `values`.
    """

    keys: Float[Tensor, "B T dim"]
    values: Float[Tensor, "B T D"]
    rates: Float[Tensor, "B T"]
    mask: Bool[Tensor, "B T"]
    negative_gradient: Callable[[Float[Tensor, "B T D"]], Float[Tensor, "B T D"]]


class Store(nn.Module):
    def __init__(self, hidden_size: int, settings: AttachSettings) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(hidden_size))

    def write(self, pairs: KeyValuePairs, stored: Arrays | None) -> Arrays:
        raise NotImplementedError

    def read(self, queries: Float[Tensor, "B T dim"], stored: Arrays) -> Float[Tensor, "B T D"]:
        raise NotImplementedError

    def gated(self, read: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
        return GAIN * self.gate * read


class NeuralStore(Store):
    """One matrix, written by the delta rule."""

    def write(self, pairs: KeyValuePairs, stored: Arrays | None) -> Arrays:
        return write_linear(pairs.keys, pairs.values, pairs.rates, pairs.mask, stored)

    def read(self, queries: Float[Tensor, "B T dim"], stored: Arrays) -> Float[Tensor, "B T D"]:
        return queries @ stored["weights"]


class SlotStore(Store):
    """Keeps the most strongly written pairs, oldest first, and reads them by cosine similarity.

    The content-based addressing follows Graves et al., 2016.
    """

    def __init__(self, hidden_size: int, settings: AttachSettings) -> None:
        super().__init__(hidden_size, settings)
        self._slots = settings.slots
        self.sharpness = nn.Parameter(torch.zeros(1))
        self.threshold = nn.Parameter(torch.full((1,), _THRESHOLD))

    def write(self, pairs: KeyValuePairs, stored: Arrays | None) -> Arrays:
        new = {"keys": pairs.keys, "values": pairs.values, "rates": pairs.rates}
        old = stored or {
            name: x.new_zeros(len(x), self._slots, *x.shape[2:]) for name, x in new.items()
        }
        candidates = {name: torch.cat([old[name], x], 1) for name, x in new.items()}
        # Flipping first breaks ties in favour of the newer pair.
        order = candidates["rates"].flip(1).argsort(dim=1, descending=True, stable=True)
        kept = (order.shape[1] - 1 - order[:, : self._slots]).sort(1).values
        return {
            name: pick(x, kept, candidates["rates"].gather(1, kept) > 0)
            for name, x in candidates.items()
        }

    def read(self, queries: Float[Tensor, "B T dim"], stored: Arrays) -> Float[Tensor, "B T D"]:
        """A later slot masks an earlier one with the same key. Below the threshold, reads tend to 0."""
        keys, rates = stored["keys"], stored["rates"]
        overwritten = (keys @ keys.mT).clamp(0, 1).pow(4).triu(1) * rates[:, None]
        priors = rates.clamp(min=1e-30).log() + (-0.99 * overwritten).log1p().sum(2)
        sharpness = _SHARPNESS * (GAIN / 4 * self.sharpness).exp()
        scores = sharpness * (queries @ keys.mT - self.threshold) + priors[:, None]
        return F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ stored["values"]


class AdapterStore(Store):
    """Reads `unit(key @ down) @ up`, where `up` takes one gradient step on the source's loss.

    The step is preconditioned by the second moments of all inputs so far, as in recursive least
    squares. A plain gradient step would grow with the source's length.
    """

    def __init__(self, hidden_size: int, settings: AttachSettings) -> None:
        super().__init__(hidden_size, settings)
        self.down = nn.Parameter(torch.randn(settings.dim, settings.rank) / 2)

    def write(self, pairs: KeyValuePairs, stored: Arrays | None) -> Arrays:
        inputs = self._inputs(pairs.keys)
        rows, _, rank = inputs.shape
        stored = stored or {
            "up": inputs.new_zeros(rows, rank, pairs.values.shape[-1]),
            "moments": torch.eye(rank).to(inputs).expand(rows, -1, -1),
        }
        weighted = (inputs * pairs.rates[..., None]).mT
        moments = stored["moments"] + weighted @ inputs
        negative_gradient = weighted @ pairs.negative_gradient(self.gated(inputs @ stored["up"]))
        return {
            "up": stored["up"] + torch.linalg.solve(moments, negative_gradient),
            "moments": moments,
        }

    def read(self, queries: Float[Tensor, "B T dim"], stored: Arrays) -> Float[Tensor, "B T D"]:
        return self._inputs(queries) @ stored["up"]

    def _inputs(self, keys: Float[Tensor, "B T dim"]) -> Float[Tensor, "B T rank"]:
        return unit(keys @ self.down.to(keys.dtype))


STORES: dict[str, type[Store]] = {
    "neural": NeuralStore,
    "slots": SlotStore,
    "adapter": AdapterStore,
}
