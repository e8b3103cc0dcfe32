"""Bugs that let padding change the results at real tokens."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

import parity
from experiments.known_bugs._bug import Bug, Params, Trial, on_models, params_of
from experiments.known_bugs._layers import VOCABULARY, WIDTH, Attention, tokens


class Positioned(Attention):
    def __init__(self, counts_padding: bool = False) -> None:
        super().__init__()
        self.max_position_embeddings, self.counts_padding = 256, counts_padding
        self.place = nn.Embedding(self.max_position_embeddings, WIDTH)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        slots = torch.arange(input_ids.shape[1])
        positions = slots if self.counts_padding else (attention_mask.cumsum(1) - 1).clamp(min=0)
        q, k, v = self.project(self.embed(input_ids) + self.place(positions))
        visible = (slots[:, None] >= slots) & attention_mask[:, None, None].bool()
        return self.attend(q, k, v, visible)


class Mixer(nn.Module):
    """A causal convolution and a running sum, which stands for a state-space layer's scan."""

    def __init__(self, fewest_masked_rows: int = 1) -> None:
        super().__init__()
        self.fewest_masked_rows = fewest_masked_rows
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        keep = attention_mask[:, None] if len(input_ids) >= self.fewest_masked_rows else 1
        x = self.conv(nn.functional.pad(self.embed(input_ids).mT * keep, (2, 0)))
        return (nn.functional.silu(x) * keep).cumsum(-1).mT


class Pooled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        keep = attention_mask[..., None]
        return torch.sum(self.embed(input_ids).tanh() * keep, 1) / keep.sum(1)


def _pooled(
    with_padding: bool, params: Params, input_ids: jax.Array, attention_mask: jax.Array
) -> jax.Array:
    x = jnp.tanh(params["embed.weight"][input_ids])
    return x.mean(1, where=None if with_padding else attention_mask[..., None] == 1)


def _unpadded() -> tuple[Tensor, Tensor]:
    input_ids = tokens()
    return input_ids, torch.ones_like(input_ids)


def _shifted_positions(faulty: bool) -> Trial:
    return on_models(parity.compare_modules, Positioned(), Positioned(faulty), *_unpadded())


def _lone_row(faulty: bool) -> Trial:
    return on_models(parity.compare_modules, Mixer(), Mixer(2 if faulty else 1), *_unpadded())


def _mean_over_padding(faulty: bool) -> Trial:
    original = Pooled()
    port = partial(_pooled, faulty), params_of(original)
    return on_models(parity.compare_modules, original, port, *_unpadded())


BUGS = (
    Bug(
        "positions count the left padding",
        "https://github.com/ndif-team/nnsight/issues/672",
        _shifted_positions,
    ),
    Bug(
        "a batch of one row is not masked",
        "https://github.com/huggingface/transformers/pull/46773",
        _lone_row,
    ),
    Bug(
        "mean pooling includes the padding",
        "https://github.com/HKUDS/LightRAG/pull/3675",
        _mean_over_padding,
    ),
)
