"""A linear memory from the last three tokens to the next one."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import GAIN, Arrays, AuxiliaryLosses, Supervision, write_linear
from torch_impl.memory import Port, PortMemory
from torch_impl.memory._network import widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first

_TAPS = 3


class NeuralStore(nn.Module):
    """Values are the next token's output embeddings, and reads are added to the last hidden state.

    Keys go through the language port's projection, which the write/read loss thus trains too.
    """

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__()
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

    def write(self, source: Source, held: Arrays | None) -> Arrays:
        anatomy, mask = source.anatomy, source.mask[:, 1:]
        embeddings = anatomy.embedding(source.ids[:, :-1]).detach()
        with without_autocast(embeddings):
            windows = self._windows(embeddings, mask, mask.shape[1])
            values = self._normalized(anatomy.head.weight.detach()[source.ids[:, 1:]])
            keys = self._keys(windows)
            seen = torch.cat([windows, values[:, :, None]], 2)
            logits = seen.flatten(2) @ widen(self.rate).flatten() / values.shape[-1] ** 0.5
            return write_linear(keys, values, logits.sigmoid(), mask, held)

    def connect(self, call: Call, held: Arrays | None) -> AuxiliaryLosses:
        def add_read(_: Any, output: Any) -> None:
            line = call.with_earlier_tokens(call.embeddings, output)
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
