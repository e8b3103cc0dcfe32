"""Fast weights beside the last feed-forward layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl.distill import bucket_loss
from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._logits import logit_settings
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import GAIN, Arrays, AuxiliaryLosses
from torch_impl.memory import EpisodicAdapter, LowRank

_LAYERS = 2
_ADVICE = "leave adapter out of stores"


class AdapterStore(nn.Module):
    """Written by one step on the source's own language-model loss."""

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__()
        self._indices = range(len(anatomy.layers()))[-_LAYERS:]
        for index in self._indices:
            anatomy.feed_forward(index)
        widths = dict.fromkeys(map(str, self._indices), (anatomy.width, anatomy.width))
        self.adapter = EpisodicAdapter(widths, settings.rank)
        self.gate = nn.Parameter(torch.zeros(len(widths), anatomy.width))
        # A model on the meta device cannot be tried until its first write.
        self._logits = {} if anatomy.head.weight.is_meta else logit_settings(anatomy, _ADVICE)

    def write(self, source: Source, held: Arrays | None) -> Arrays:
        logits = self._logits = self._logits or logit_settings(source.anatomy, _ADVICE)

        def source_losses(fast: dict[str, LowRank[Tensor]]) -> Float[Tensor, "B"]:
            def change(place: int, x: Tensor) -> Tensor:
                # The gate scales the value but not the gradient, which a closed gate would stop.
                y: Tensor = self.adapter(x, fast[self.adapter.names[place]])
                return y - (1 - GAIN * self.gate[place].detach()) * y.detach()

            with Hooks() as hooks, torch.enable_grad():
                self._add(source.anatomy, hooks, change)
                # No gradient is wanted below the fast weights, so those layers keep no activations.
                hooks.before(source.anatomy.decoder, _set_grad_mode(False))
                hooks.before(source.anatomy.layers()[self._indices[0]], _set_grad_mode(True))
                return _mean_losses(source, source.hidden(), logits)

        earlier = None if held is None else self._layers(held)
        return _flat(self.adapter.write(source_losses, len(source.ids), earlier))

    def connect(self, call: Call, held: Arrays | None) -> AuxiliaryLosses:
        layers = self.adapter.init_weights(1) if held is None else self._layers(held)

        def change(place: int, x: Tensor) -> Tensor:
            fast = LowRank(*map(call.for_rows, layers[self.adapter.names[place]]))
            return GAIN * self.gate[place] * self.adapter(x, fast)  # type: ignore[no-any-return]

        self._add(call.anatomy, call.hooks, change)
        return lambda _: {}

    def _layers(self, held: Arrays) -> dict[str, LowRank[Tensor]]:
        return {
            name: LowRank(*(held[f"{name}.{part}"] for part in LowRank._fields))
            for name in self.adapter.names
        }

    def _add(self, anatomy: Anatomy, hooks: Hooks, change: Callable[[int, Tensor], Tensor]) -> None:
        def add(place: int, args: Any, output: Any) -> Any:
            if isinstance(output, tuple):  # a mixture of experts adds its router's scores
                return add(place, args, output[0]), *output[1:]
            return output + change(place, args[0]).to(output.dtype)

        for place, index in enumerate(self._indices):
            hooks.keep_activations(anatomy.layers()[index])
            hooks.after(anatomy.feed_forward(index), functools.partial(add, place))


def _set_grad_mode(enabled: bool) -> Callable[..., None]:
    def hook(*_: Any) -> None:
        torch.set_grad_enabled(enabled)

    return hook


def _mean_losses(
    source: Source, hidden: Float[Tensor, "B T D"], logits: dict[str, Any]
) -> Float[Tensor, "B"]:
    """They sum to the sum of each text's mean loss, which is all that the gradient needs."""
    head, mask = source.anatomy.head, source.mask[:, 1:].clone()
    lengths = mask.sum(1, keepdim=True).clamp(min=1)
    total = bucket_loss(
        hidden[:, :-1].to(head.weight.dtype),
        head.weight.detach(),
        None,
        labels=source.ids[:, 1:].clone(),
        mask=mask,
        weights=1 / lengths.to(torch.promote_types(hidden.dtype, torch.float32)),
        bias=None if getattr(head, "bias", None) is None else head.bias.detach(),
        normalizer=len(mask),
        **logits,
    )
    return total.loss.expand(len(mask))


def _flat(fast: dict[str, LowRank[Tensor]]) -> Arrays:
    return {
        f"{name}.{part}": x for name, layer in fast.items() for part, x in layer._asdict().items()
    }
