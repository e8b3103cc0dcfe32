"""The two kinds of decoder pass: over a source to write it, and over the model's input to read."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from torch_impl._masks import as_mask
from torch_impl._modes import evaluating
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout
from torch_impl.memory._packing import pick, unmasked_first
from twinspec.checks import check_array

_WINDOW = 1024  # keeps the cost of a write linear in the source's length


def window_length(config: Any) -> int:
    return min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)


class Projections:
    """Records one attention layer's projections, before any rotary position embedding."""

    def __init__(self, layout: ModelLayout, hooks: Hooks) -> None:
        self.attention, self._heads = layout.attention(), layout.heads()
        self._device = layout.device
        self._outputs: dict[int, Tensor] = {}
        for index, module in enumerate(self.attention.inputs):
            hooks.after(module, lambda _, x, index=index: self._outputs.update({index: x}))  # type: ignore[misc]

    def latest(self) -> tuple[Float[Tensor, "B heads T D"], ...]:
        """Returns the queries, keys and values of the latest pass."""
        heads, key_heads, head_dim = self._heads
        joined = torch.cat([self._outputs[index] for index in sorted(self._outputs)], -1)
        by_head = torch.unflatten(joined.to(self._device), -1, (-1, head_dim)).transpose(1, 2)
        return torch.split(by_head, [heads, key_heads, key_heads], 1)


class SourceBatch:
    """A batch of texts to write, with all padding moved to the right.

    Attributes:
        project: Whether `hidden` also records one attention layer's keys and values.
    """

    def __init__(
        self, layout: ModelLayout, ids: Int[Tensor, "B T"], mask: Shaped[Tensor, "B T"] | None
    ) -> None:
        if not isinstance(ids, Tensor):
            raise TypeError(
                f"source_ids is a {type(ids).__name__}; pass a [B, T] tensor of token ids"
            )
        check_array(
            "source_ids", ids, "integer", ("B", "T"), empty=len(ids.shape) == 2 and len(ids) > 0
        )
        check_array("the source's mask", mask, "any", tuple(ids.shape))
        ids = ids.to(layout.device, torch.long)
        mask = (
            torch.ones_like(ids, dtype=torch.bool)
            if mask is None
            else as_mask("the source's mask", mask.to(ids.device))
        )
        ids, mask = (
            torch.nn.functional.pad(x, (0, 2)) for x in (ids, mask)
        )  # at least one token pair
        counts = mask.sum(1, keepdim=True)
        vocabulary = len(layout.embedding.weight)
        self.mask = torch.arange(max(2, int(counts.max())), device=ids.device) < counts
        self.ids = pick(ids, unmasked_first(mask)[:, : self.mask.shape[1]], self.mask)
        if len(invalid := self.ids[(self.ids < 0) | (self.ids >= vocabulary)]):
            raise ValueError(
                f"source_ids holds {int(invalid[0])}; token ids must be below {vocabulary}"
            )
        self.layout, self.project = layout, False
        self._projected: list[tuple[Tensor, ...]] = []

    def hidden(self) -> Float[Tensor, "B T D"]:
        """Returns the last hidden states, without dropout. Long sources run in separate windows."""
        decoder, states = self.layout.decoder, []
        with Hooks() as hooks, evaluating(decoder):
            projections = Projections(self.layout, hooks) if self.project else None
            self._projected = []
            for ids in self.ids.split(window_length(self.layout.config), 1):
                # The padding is on the right, so the causal mask already hides it.
                inputs = {"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids)}
                states.append(decoder(**inputs, use_cache=False)[0].to(ids.device))
                if projections:
                    self._projected.append(tuple(x.detach() for x in projections.latest()[1:]))
        return torch.cat(states, 1)

    def deduplicate(self) -> Int[Tensor, "B"]:
        """Keeps one copy of each text, and returns the new index of each original row."""
        texts, rows = torch.where(self.mask, self.ids, -1).unique(dim=0, return_inverse=True)
        self.ids, self.mask = texts.clamp(min=0), texts >= 0
        return rows  # type: ignore[no-any-return]

    def keys_and_values(self) -> list[Float[Tensor, "B key_heads T D"]]:
        """Returns those that `hidden` recorded, running it first if necessary."""
        if not self._projected:
            with torch.no_grad():
                self.hidden()
        return [torch.cat(windows, 2) for windows in zip(*self._projected, strict=True)]


class DecoderCall:
    """Tracks the current call of the decoder, of which `generate` makes many, and sets position ids.

    Attributes:
        embeddings: The input embeddings of the call's new tokens.
        mask: The attention mask over the cached and the new tokens.
    """

    embeddings: Float[Tensor, "B T D"]
    mask: Bool[Tensor, "B past+T"]

    def __init__(self, layout: ModelLayout, hooks: Hooks, has_labels: bool) -> None:
        self.layout, self.hooks, self.has_labels = layout, hooks, has_labels
        self._argument_names = list(inspect.signature(layout.decoder.forward).parameters)
        hooks.before(layout.decoder, self._before_decoder)

    def expand_to_rows(self, stored: Shaped[Tensor, "memories *rest"]) -> Shaped[Tensor, "B *rest"]:
        """Broadcasts a single memory to all rows, or repeats each memory for its row's beams."""
        rows, stored = len(self.embeddings), stored.to(self.embeddings.device)
        if len(stored) in (1, rows):
            return stored.expand(rows, *stored.shape[1:])
        return stored.repeat_interleave(rows // len(stored), 0)

    def with_cached_tokens(
        self, features: Float[Tensor, "B T F"], output: Any
    ) -> Float[Tensor, "B past+T F"]:
        """Appends the new tokens' features to the output's cache, if any, and returns all so far."""
        sequence, cache = features.detach(), find_cache(output)
        if cache is not None:
            if not isinstance(cache.layers[-1], _FeatureCache):
                cache.layers.append(_FeatureCache())  # type: ignore[no-untyped-call]
            own_mask = self.mask[:, None, -sequence.shape[1] :, None].to(sequence)
            sequence, cached_mask = (
                x[:, 0] for x in cache.layers[-1].update(sequence[:, None], own_mask)
            )
            if (
                sequence.shape[1] == self.mask.shape[1]
            ):  # a recurrent model is given its mask only once
                self.mask = self.mask & (cached_mask[..., 0] != 0)
        if sequence.shape[1] != self.mask.shape[1]:
            raise ValueError("the cache was filled without the memory; fill it through this model")
        return sequence

    def _before_decoder(
        self, args: Any, kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        kwargs = dict(zip(self._argument_names, args, strict=False)) | kwargs
        embeddings = kwargs.get("inputs_embeds")
        mask = kwargs.get("attention_mask")
        self.embeddings = (
            self.layout.embed(kwargs["input_ids"]) if embeddings is None else embeddings
        )
        rows, length, _ = self.embeddings.shape
        cache = find_cache(kwargs)
        past = 0
        with suppress(ValueError):  # older versions of transformers raise for a recurrent model
            past = 0 if cache is None else int(cache.get_seq_length())
        if mask is None:
            self.mask = self.embeddings.new_ones((rows, past + length), dtype=torch.bool)
            return (), kwargs
        if getattr(mask, "shape", None) != (rows, past + length):
            raise ValueError(
                f"memory needs an attention_mask of shape {[rows, past + length]}, over the cached and "
                "the new tokens; 4D masks, and so static caches, are not supported"
            )
        self.mask = as_mask("attention_mask", mask)
        if kwargs.get("position_ids") is None and "position_ids" in self._argument_names:
            indices = torch.arange(past + length, device=mask.device)
            positions = torch.where(self.mask, self.mask.cumsum(1) - 1, indices)
            kwargs["position_ids"] = positions[:, past:]
        return (), kwargs


class _FeatureCache(DynamicLayer):
    """An extra layer of the model's cache, so that beam search and cropping apply to it too."""


def find_cache(values: Any) -> Any:
    """Finds the cache by its type, since its name differs between versions of transformers."""
    return next((value for value in values.values() if isinstance(value, Cache)), None)
