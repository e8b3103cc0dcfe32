"""A linear memory from the last three tokens to the next one."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Source, cache_among
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores._protocol import GAIN, Arrays, AuxiliaryLosses, Store, Supervision
from torch_impl.memory import Port, PortMemory, init_state, memory_scan
from torch_impl.memory._network import widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first

_TAPS, _CHUNK = 3, 16
_MOST_OVERLAP = 1.5  # a chunk's step diverges past 2


class NeuralStore(Store):
    """Values are the next token's output embeddings, and reads are added to the last hidden state.

    Keys go through the language port's projection, which the write/read loss thus trains too.
    """

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__(anatomy, settings)
        width, ports = anatomy.width, {"language": Port(anatomy.width)}
        if anatomy.embedding.weight.shape[1] != width:
            raise ValueError(
                "the model's embeddings are narrower than its layers; leave neural out of stores"
            )
        if anatomy.image_token is not None:
            ports["vision"] = Port(width, temporal=False)
        self.ports = PortMemory(ports, settings.dim, depth=1)
        self.taps = nn.Parameter(torch.full((_TAPS, width), _TAPS**-0.5 / GAIN))
        self.rate = nn.Parameter(
            torch.zeros(_TAPS + 1, width)
        )  # over the key's tokens and the value
        self.opening = nn.Parameter(torch.zeros(width))
        self.gate = nn.Parameter(torch.zeros(width))

    def write(self, source: Source) -> Arrays:
        anatomy, mask = source.anatomy, source.mask[:, 1:]
        embeddings = anatomy.embedding(source.ids[:, :-1]).detach()
        with without_autocast(embeddings):
            windows = self._windows(embeddings, mask, mask.shape[1])
            values = self._normalized(anatomy.head.weight.detach()[source.ids[:, 1:]])
            keys = self._keys(windows)
            seen = torch.cat([windows, values[:, :, None]], 2)
            logits = seen.flatten(2) @ widen(self.rate).flatten() / values.shape[-1] ** 0.5
            rates = logits.sigmoid() * mask
            blank = init_state([keys.new_zeros(len(keys), keys.shape[-1], values.shape[-1])])
            lr = _stable(rates, keys) / 2  # a lone token at the top rate is stored exactly
        _, state = memory_scan(
            keys, keys, values, blank, lr=lr, momentum=0.0, decay=0.0, chunk_size=_CHUNK, mask=mask
        )
        return {"weights": state.weights[0]}

    def connect(self, call: Call, held: Arrays | None) -> AuxiliaryLosses:
        def add_read(_: Any, output: Any) -> None:
            line = _with_earlier_tokens(call, cache_among(output))
            hidden = output["last_hidden_state"]
            if held is not None:
                with without_autocast(hidden):
                    keys = self._keys(self._windows(line, call.mask, hidden.shape[1]))
                    read = keys @ call.for_rows(held["weights"]).to(keys.dtype)
                    opening = (
                        self._normalized(hidden) @ widen(self.opening) / hidden.shape[-1] ** 0.5
                    )
                    read = 2 * opening.sigmoid()[..., None] * (GAIN * self.gate) * read
                output["last_hidden_state"] = hidden + read.to(hidden.dtype)

        def losses(given: Supervision) -> dict[str, Tensor]:
            observed = {
                "language": given.prompt & ~given.image,
                "vision": given.prompt & given.image,
            }
            features = dict.fromkeys(self.ports.ports, call.embeddings)
            return {"write_read": self.ports.write_read_loss(features, observed).per_example}

        call.hooks.after(call.anatomy.decoder, add_read)
        return losses

    def _windows(
        self, line: Float[Tensor, "B N D"], mask: Bool[Tensor, "B N"], last: int
    ) -> Float[Tensor, "B last taps D"]:
        """Each of the last tokens, and the unmasked ones before it."""
        ranks = mask.cumsum(1)[:, -last:, None] - 1 - torch.arange(_TAPS, device=line.device)
        ranks, found = ranks.flatten(1), ranks.flatten(1) >= 0
        tokens = pick(line, pick(unmasked_first(mask), ranks, found), found)
        return torch.unflatten(self._normalized(tokens), 1, (last, _TAPS))

    def _keys(self, windows: Float[Tensor, "B T taps D"]) -> Float[Tensor, "B T dim"]:
        # Each tap rotates the channels, so that "a b" and "b a" have different keys from the start.
        taps = (windows * (GAIN * self.taps)).unbind(2)
        mixed = torch.stack([x.roll(shift, -1) for shift, x in enumerate(taps)]).sum(0)
        return self.ports.keys("language", mixed)

    def _normalized(self, x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
        return F.layer_norm(x.to(widen(self.gate).dtype), x.shape[-1:])


def _stable(rates: Float[Tensor, "B T"], keys: Float[Tensor, "B T dim"]) -> Float[Tensor, "B T"]:
    """Lowers the rates of keys that overlap within a chunk, by Gershgorin's bound on the step."""
    length, spare = rates.shape[1], -rates.shape[1] % _CHUNK
    chunks = F.pad(keys, (0, 0, 0, spare)).unflatten(1, (-1, _CHUNK))
    chunk_rates = F.pad(rates, (0, spare)).unflatten(1, (-1, _CHUNK, 1))
    overlap: Tensor = (chunks @ chunks.mT).abs() @ chunk_rates
    return rates / (overlap.flatten(1)[:, :length] / _MOST_OVERLAP).clamp(min=1)


class _EarlierTokens(DynamicLayer):
    """Embeddings, kept in the model's cache so that beam search and cropping move them along."""


def _with_earlier_tokens(call: Call, cache: Any) -> Float[Tensor, "B past+T D"]:
    line = call.embeddings.detach()
    if cache is not None:
        if not isinstance(cache.layers[-1], _EarlierTokens):
            cache.layers.append(_EarlierTokens())  # type: ignore[no-untyped-call]
        line = cache.layers[-1].update(line[:, None], line[:, None, :, :1])[0][:, 0]
    if line.shape[1] != call.mask.shape[1]:
        raise ValueError("the cache was filled without the memory; fill it through this model")
    return line
