"""The two kinds of pass through the decoder: over a source to write it, and over the model's input."""

import inspect
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from torch_impl._masks import as_mask
from torch_impl._modes import evaluating
from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks
from torch_impl.memory._packing import pick, unmasked_first
from twinspec.checks import check_array

_WINDOW = 1024  # keeps the cost of a write linear in the source's length


def window_of(config: Any) -> int:
    return min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)


class Projections:
    """Records what one attention layer projects, before any rotation by position."""

    def __init__(self, anatomy: Anatomy, hooks: Hooks) -> None:
        self.attention, self._heads = anatomy.attention(), anatomy.heads()
        self._outputs: dict[int, Tensor] = {}
        for index, module in enumerate(self.attention.inputs):
            hooks.after(module, lambda _, x, index=index: self._outputs.update({index: x}))  # type: ignore[misc]

    def latest(self) -> tuple[Float[Tensor, "B heads T D"], ...]:
        """Queries, keys and values."""
        heads, key_heads, width = self._heads
        joined = torch.cat([self._outputs[index] for index in sorted(self._outputs)], -1)
        by_head = torch.unflatten(joined, -1, (-1, width)).transpose(1, 2)
        return torch.split(by_head, [heads, key_heads, key_heads], 1)


class Source:
    """A batch of texts to write, moved left so that all padding follows them.

    Attributes:
        project: Whether a pass records one attention layer's keys and values.
    """

    def __init__(
        self, anatomy: Anatomy, ids: Int[Tensor, "B T"], mask: Shaped[Tensor, "B T"] | None
    ) -> None:
        if not isinstance(ids, Tensor):
            raise TypeError(
                f"source_ids is a {type(ids).__name__}; pass a [B, T] tensor of token ids"
            )
        check_array(
            "source_ids", ids, "integer", ("B", "T"), empty=len(ids.shape) == 2 and len(ids) > 0
        )
        check_array("the source's mask", mask, "any", tuple(ids.shape))
        ids = ids.to(anatomy.embedding.weight.device, torch.long)
        mask = (
            torch.ones_like(ids, dtype=torch.bool)
            if mask is None
            else as_mask("the source's mask", mask.to(ids.device))
        )
        ids, mask = (torch.nn.functional.pad(x, (0, 2)) for x in (ids, mask))  # room for one pair
        counts = mask.sum(1, keepdim=True)
        vocabulary = len(anatomy.embedding.weight)
        self.mask = torch.arange(max(2, int(counts.max())), device=ids.device) < counts
        self.ids = pick(ids, unmasked_first(mask)[:, : self.mask.shape[1]], self.mask)
        if len(strays := self.ids[(self.ids < 0) | (self.ids >= vocabulary)]):
            raise ValueError(
                f"source_ids holds {int(strays[0])}; the model's ids lie below {vocabulary}"
            )
        self.anatomy, self.project = anatomy, False
        self._projected: list[tuple[Tensor, ...]] = []

    def hidden(self) -> Float[Tensor, "B T D"]:
        """The last hidden states, without dropout. A long source is run in separate windows."""
        decoder, states = self.anatomy.decoder, []
        with Hooks() as hooks, evaluating(decoder):
            projections = Projections(self.anatomy, hooks) if self.project else None
            self._projected = []
            for ids in self.ids.split(
                window_of(self.anatomy.config), 1
            ):  # causality hides the padding
                inputs = {"input_ids": ids.clone(), "attention_mask": torch.ones_like(ids)}
                states.append(decoder(**inputs, use_cache=False)[0])
                if projections:
                    self._projected.append(tuple(x.detach() for x in projections.latest()[1:]))
        return torch.cat(states, 1)

    def drop_repeats(self) -> Int[Tensor, "B"]:
        """Keeps each text once, and returns where each row's text then is."""
        texts, rows = torch.where(self.mask, self.ids, -1).unique(dim=0, return_inverse=True)
        self.ids, self.mask = texts.clamp(min=0), texts >= 0
        return rows  # type: ignore[no-any-return]

    def keys_and_values(self) -> list[Float[Tensor, "B key_heads T D"]]:
        """From an earlier pass, if there was one."""
        if not self._projected:
            with torch.no_grad():
                self.hidden()
        return [torch.cat(windows, 2) for windows in zip(*self._projected, strict=True)]


class Call:
    """Follows each call of the decoder, of which `generate` makes many, and gives it position ids.

    Attributes:
        embeddings: Those of the latest call's own tokens.
        mask: Over the cached tokens and the call's own.
    """

    embeddings: Float[Tensor, "B T D"]
    mask: Bool[Tensor, "B past+T"]

    def __init__(self, anatomy: Anatomy, hooks: Hooks, has_labels: bool) -> None:
        self.anatomy, self.hooks, self.has_labels = anatomy, hooks, has_labels
        self._names = list(inspect.signature(anatomy.decoder.forward).parameters)
        hooks.before(anatomy.decoder, self._begin)

    def for_rows(self, held: Shaped[Tensor, "memories *rest"]) -> Shaped[Tensor, "B *rest"]:
        """One memory serves all rows, and each of several serves the beams that grew from its row."""
        rows, held = len(self.embeddings), held.to(self.embeddings.device)
        if len(held) in (1, rows):
            return held.expand(rows, *held.shape[1:])
        return held.repeat_interleave(rows // len(held), 0)

    def with_earlier_tokens(
        self, features: Float[Tensor, "B T F"], output: Any
    ) -> Float[Tensor, "B past+T F"]:
        """Adds features of the call's tokens to the cache in the decoder's output, if it has one."""
        line, cache = features.detach(), cache_among(output)
        if cache is not None:
            if not isinstance(cache.layers[-1], _EarlierTokens):
                cache.layers.append(_EarlierTokens())  # type: ignore[no-untyped-call]
            own = self.mask[:, None, -line.shape[1] :, None].to(line)
            line, counted = (x[:, 0] for x in cache.layers[-1].update(line[:, None], own))
            if line.shape[1] == self.mask.shape[1]:  # a recurrent model is given its mask only once
                self.mask = self.mask & (counted[..., 0] != 0)
        if line.shape[1] != self.mask.shape[1]:
            raise ValueError("the cache was filled without the memory; fill it through this model")
        return line

    def _begin(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        kwargs = dict(zip(self._names, args, strict=False)) | kwargs
        embeddings = kwargs.get("inputs_embeds")
        mask = kwargs.get("attention_mask")
        self.embeddings = (
            self.anatomy.embedding(kwargs["input_ids"]) if embeddings is None else embeddings
        )
        rows, length, _ = self.embeddings.shape
        cache = cache_among(kwargs)
        past = 0 if cache is None else int(cache.get_seq_length())
        if mask is None:
            self.mask = self.embeddings.new_ones((rows, past + length), dtype=torch.bool)
            return (), kwargs
        if getattr(mask, "shape", None) != (rows, past + length):
            raise ValueError(
                f"memory needs an attention_mask of shape {[rows, past + length]}, over the cached and "
                "the new tokens; masks of four axes, and so static caches, do not work with it"
            )
        self.mask = as_mask("attention_mask", mask)
        if kwargs.get("position_ids") is None and "position_ids" in self._names:
            counted = torch.arange(past + length, device=mask.device)
            positions = torch.where(self.mask, self.mask.cumsum(1) - 1, counted)
            kwargs["position_ids"] = positions[:, past:]
        return (), kwargs


class _EarlierTokens(DynamicLayer):
    """Kept in the model's cache, so that beam search and cropping move them along."""


def cache_among(values: Any) -> Any:
    """By its type, since its name differs between versions of transformers."""
    return next((value for value in values.values() if isinstance(value, Cache)), None)
