"""Slots that hold one attention layer's keys and values."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._passes import Call, Projections, Source
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import GAIN, Arrays, AuxiliaryLosses, Supervision
from torch_impl.memory import SlotReader, Slots


class SlotStore(nn.Module):
    """That layer's queries read them, and the read joins what its heads attended to."""

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__()
        anatomy.attention()
        heads, _, width = anatomy.heads()
        self.reader = SlotReader(heads, settings.slots)
        self.gate = nn.Parameter(torch.zeros(heads * width))

    def write(self, source: Source, held: Arrays | None) -> Arrays:
        keys, values = source.keys_and_values()
        observed = source.mask
        if held is not None:  # each slot is pooled as one more token
            keys, values = (
                torch.cat([held[name], x.to(held[name].dtype)], 2)
                for name, x in (("keys", keys), ("values", values))
            )
            observed = torch.cat([held["filled"], observed], 1)
        return self.reader.write(keys, values, observed)._asdict()

    def connect(self, call: Call, held: Arrays | None) -> AuxiliaryLosses:
        projections = Projections(call.anatomy, call.hooks)
        call.hooks.keep_activations(projections.attention.layer)

        def add_read(args: Any, kwargs: dict[str, Any]) -> Any:
            slots = Slots(**{name: call.for_rows(x) for name, x in (held or {}).items()})
            read = self.reader.read(projections.latest()[0], slots).transpose(1, 2).flatten(2)
            return (args[0] + (GAIN * self.gate * read).to(args[0].dtype), *args[1:]), kwargs

        def losses(given: Supervision) -> dict[str, Tensor]:
            out = self.reader(*projections.latest(), given.prompt, given.answers)
            return {"reader": out.per_example}

        if held is not None:
            call.hooks.before(projections.attention.output, add_read)
        return losses
