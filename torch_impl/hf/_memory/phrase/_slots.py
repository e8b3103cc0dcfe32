"""Slots that hold one attention layer's keys and values."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._memory.passes import DecoderCall, Projections, SourceBatch
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import GAIN, Arrays, AuxiliaryLosses, Supervision
from torch_impl.memory import SlotReader, Slots


class SlotStore(nn.Module):
    """The layer's queries read the slots, and the result is added before its output projection."""

    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__()
        layout.attention()
        heads, _, head_dim = layout.heads()
        self.reader = SlotReader(heads, settings.slots)
        self.gate = nn.Parameter(torch.zeros(heads * head_dim))

    def write(self, source: SourceBatch, stored: Arrays | None) -> Arrays:
        keys, values = source.keys_and_values()
        observed = source.mask
        if stored is not None:  # each existing slot is pooled as if it were a token
            keys, values = (
                torch.cat([stored[name], x.to(stored[name].dtype)], 2)
                for name, x in (("keys", keys), ("values", values))
            )
            observed = torch.cat([stored["filled"], observed], 1)
        return self.reader.write(keys, values, observed)._asdict()

    def connect(self, call: DecoderCall, stored: Arrays | None) -> AuxiliaryLosses:
        projections = Projections(call.layout, call.hooks)
        call.hooks.disable_checkpointing(projections.attention.layer)

        def add_read(args: Any, kwargs: dict[str, Any]) -> Any:
            slots = Slots(**{name: call.expand_to_rows(x) for name, x in (stored or {}).items()})
            read = self.reader.read(projections.latest()[0], slots).transpose(1, 2).flatten(2)
            return (args[0] + (GAIN * self.gate * read).to(args[0]), *args[1:]), kwargs

        def losses(supervision: Supervision) -> dict[str, Tensor]:
            out = self.reader(*projections.latest(), supervision.prompt, supervision.answers)
            return {"reader": out.per_example}

        if stored is not None:
            call.hooks.before(projections.attention.output, add_read)
        return losses
