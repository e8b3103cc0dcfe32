"""Low-rank fast weights in parallel with the last feed-forward layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl._sums import wide_dtype
from torch_impl.distill import bucket_loss
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._logits import logit_settings
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import GAIN, Arrays, AuxiliaryLosses
from torch_impl.memory import EpisodicAdapter, LowRank

_ADAPTED_LAYERS = 2
_ERROR_HINT = "leave adapter out of stores"


class AdapterStore(nn.Module):
    """Fast weights that take one gradient step on the source's language-model loss."""

    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__()
        self._indices = range(len(layout.layers()))[-_ADAPTED_LAYERS:]
        for index in self._indices:
            layout.feed_forward(index)
        shapes = dict.fromkeys(map(str, self._indices), (layout.hidden_size, layout.hidden_size))
        self.adapter = EpisodicAdapter(shapes, settings.rank)
        self.gate = nn.Parameter(torch.zeros(len(shapes), layout.hidden_size))
        # A model on the meta device cannot be probed until its first write.
        self._logit_settings = (
            {} if layout.head.weight.is_meta else logit_settings(layout, _ERROR_HINT)
        )

    def write(self, source: SourceBatch, stored: Arrays | None) -> Arrays:
        logits = self._logit_settings = self._logit_settings or logit_settings(
            source.layout, _ERROR_HINT
        )

        def source_losses(fast: dict[str, LowRank[Tensor]]) -> Float[Tensor, "B"]:
            def delta(position: int, x: Tensor) -> Tensor:
                # The gate scales the value but not the gradient, which a gate of 0 would block.
                y: Tensor = self.adapter(x, fast[self.adapter.names[position]])
                return y - (1 - GAIN * self.gate[position].detach()) * y.detach()

            with Hooks() as hooks, torch.enable_grad():
                self._hook_layers(source.layout, hooks, delta)
                # No gradient is needed below the fast weights, so those layers keep no activations.
                hooks.before(source.layout.decoder, _set_grad_mode(False))
                hooks.before(source.layout.layers()[self._indices[0]], _set_grad_mode(True))
                return _mean_losses(source, source.hidden(), logits)

        previous = None if stored is None else self._layers(stored)
        return _flatten(self.adapter.write(source_losses, len(source.ids), previous))

    def connect(self, call: DecoderCall, stored: Arrays | None) -> AuxiliaryLosses:
        layers = self.adapter.init_weights(1) if stored is None else self._layers(stored)

        def delta(position: int, x: Tensor) -> Tensor:
            fast = LowRank(*map(call.expand_to_rows, layers[self.adapter.names[position]]))
            return GAIN * self.gate[position] * self.adapter(x, fast)  # type: ignore[no-any-return]

        self._hook_layers(call.layout, call.hooks, delta)
        return lambda _: {}

    def _layers(self, stored: Arrays) -> dict[str, LowRank[Tensor]]:
        return {
            name: LowRank(*(stored[f"{name}.{part}"] for part in LowRank._fields))
            for name in self.adapter.names
        }

    def _hook_layers(
        self, layout: ModelLayout, hooks: Hooks, delta: Callable[[int, Tensor], Tensor]
    ) -> None:
        def add(position: int, args: Any, output: Any) -> Any:
            if isinstance(output, tuple):  # a mixture of experts also returns router scores
                return add(position, args, output[0]), *output[1:]
            return output + delta(position, args[0].to(layout.device)).to(output)

        for position, index in enumerate(self._indices):
            hooks.disable_checkpointing(layout.layers()[index])
            hooks.after(layout.feed_forward(index), functools.partial(add, position))


def _set_grad_mode(enabled: bool) -> Callable[..., None]:
    def hook(*_: Any) -> None:
        torch.set_grad_enabled(enabled)

    return hook


def _mean_losses(
    source: SourceBatch, hidden: Float[Tensor, "B T D"], logits: dict[str, Any]
) -> Float[Tensor, "B"]:
    """Returns the batch's average of the per-source mean losses, repeated for each source.

    The write differentiates only their sum, which equals the sum of the true per-source means.
    """
    head, mask = source.layout.head, source.mask[:, 1:].clone()
    lengths = mask.sum(1, keepdim=True).clamp(min=1)
    # A dense cross-entropy is no faster on a CPU, and doubles the write's peak memory.
    total = bucket_loss(
        hidden[:, :-1].to(head.weight),
        head.weight.detach(),
        None,
        labels=source.ids[:, 1:].clone(),
        mask=mask,
        weights=1 / lengths.to(wide_dtype(hidden.dtype)),
        bias=None if getattr(head, "bias", None) is None else head.bias.detach(),
        normalizer=len(mask),
        **logits,
    )
    return total.loss.to(hidden.device).expand(len(mask))


def _flatten(fast: dict[str, LowRank[Tensor]]) -> Arrays:
    return {
        f"{name}.{part}": x for name, layer in fast.items() for part, x in layer._asdict().items()
    }
