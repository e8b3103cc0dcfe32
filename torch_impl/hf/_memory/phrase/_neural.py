"""A linear memory from the last three tokens to the next one."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import GAIN, Arrays, AuxiliaryLosses, Supervision, write_linear
from torch_impl.memory import Port, PortMemory
from torch_impl.memory._network import widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first

_TAPS = 3


class NeuralStore(nn.Module):
    """Stores each next token's output embedding, and adds what it reads to the last hidden state.

    The keys use the language port's projection, so the write/read loss trains them too.
    """

    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__()
        hidden_size, ports = layout.hidden_size, {"language": Port(layout.hidden_size)}
        if layout.embedding.weight.shape[1] != hidden_size:
            raise ValueError(
                "the model's embeddings are smaller than its hidden size; leave neural out of stores"
            )
        if layout.image_token is not None:
            ports["vision"] = Port(hidden_size, temporal=False)
        self.ports = PortMemory(ports, settings.dim, depth=1)
        self.taps = nn.Parameter(torch.full((_TAPS, hidden_size), _TAPS**-0.5 / GAIN))
        # `rate` predicts each write's learning rate from the key's tokens and the value.
        self.rate = nn.Parameter(torch.zeros(_TAPS + 1, hidden_size))
        # `opening` scales the read by position, from the hidden state, and `gate` by channel.
        self.opening = nn.Parameter(torch.zeros(hidden_size))
        self.gate = nn.Parameter(torch.zeros(hidden_size))

    def write(self, source: SourceBatch, stored: Arrays | None) -> Arrays:
        layout, mask = source.layout, source.mask[:, 1:]
        embeddings = layout.embed(source.ids[:, :-1]).detach()
        with without_autocast(embeddings):
            windows = self._windows(embeddings, mask, mask.shape[1])
            values = self._normalized(layout.head_rows(source.ids[:, 1:]))
            keys = self._keys(windows)
            inputs = torch.cat([windows, values[:, :, None]], 2)
            logits = inputs.flatten(2) @ widen(self.rate).flatten() / values.shape[-1] ** 0.5
            return write_linear(keys, values, logits.sigmoid(), mask, stored)

    def connect(self, call: DecoderCall, stored: Arrays | None) -> AuxiliaryLosses:
        def add_read(_: Any, output: Any) -> None:
            sequence = call.with_cached_tokens(call.embeddings, output)
            hidden = output["last_hidden_state"]
            if stored is not None:
                with without_autocast(hidden):
                    keys = self._keys(self._windows(sequence, call.mask, hidden.shape[1]))
                    read = keys @ call.expand_to_rows(stored["weights"]).to(keys.dtype)
                    opening = (
                        self._normalized(hidden.to(keys.device))
                        @ widen(self.opening)
                        / hidden.shape[-1] ** 0.5
                    )
                    read = 2 * opening.sigmoid()[..., None] * (GAIN * self.gate) * read
                output["last_hidden_state"] = hidden + read.to(hidden)

        def losses(supervision: Supervision) -> dict[str, Tensor]:
            observed = {
                "language": supervision.prompt & ~supervision.image,
                "vision": supervision.prompt & supervision.image,
            }
            features = dict.fromkeys(self.ports.ports, call.embeddings)
            return {"write_read": self.ports.write_read_loss(features, observed).per_example}

        call.hooks.after(call.layout.decoder, add_read)
        return losses

    def _windows(
        self, sequence: Float[Tensor, "B N D"], mask: Bool[Tensor, "B N"], length: int
    ) -> Float[Tensor, "B length taps D"]:
        """Returns each of the last `length` tokens together with the unmasked tokens before it."""
        ranks = mask.cumsum(1)[:, -length:, None] - 1 - torch.arange(_TAPS, device=sequence.device)
        ranks, valid = ranks.flatten(1), ranks.flatten(1) >= 0
        tokens = pick(sequence, pick(unmasked_first(mask), ranks, valid), valid)
        return torch.unflatten(self._normalized(tokens), 1, (length, _TAPS))

    def _keys(self, windows: Float[Tensor, "B T taps D"]) -> Float[Tensor, "B T dim"]:
        # Each tap rotates the channels, so that "a b" and "b a" have different keys from the start.
        taps = (windows * (GAIN * self.taps)).unbind(2)
        mixed = torch.stack([x.roll(shift, -1) for shift, x in enumerate(taps)]).sum(0)
        return self.ports.keys("language", mixed)

    def _normalized(self, x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
        return F.layer_norm(x.to(widen(self.gate).dtype), x.shape[-1:])
