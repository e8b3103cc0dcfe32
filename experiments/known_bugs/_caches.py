"""Bugs in decoding with a cache, which is compared with a full pass of the same model."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import parity
from experiments.known_bugs._bug import Bug, Trial
from experiments.known_bugs._layers import Attention, rotate, tokens


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    seen: int


class Decoder(Attention):
    """Its cache evicts the tokens that have left the window."""

    def __init__(self, masks_from_start: bool = False, counts_kept: bool = False) -> None:
        super().__init__()
        self.sliding_window = 64
        self.masks_from_start, self.counts_kept = masks_from_start, counts_kept

    def forward(self, input_ids: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        start, new = cache.seen if cache else 0, input_ids.shape[1]
        q, k, v = self.project(self.embed(input_ids))
        q, k = (rotate(x, torch.arange(start, start + new)) for x in (q, k))
        if cache:
            k, v = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        slots = torch.arange(k.shape[2])
        distance = slots[-new:, None] - slots
        visible = (distance >= 0) & (distance < self.sliding_window)
        output = self.attend(q, k, v, None if cache and self.masks_from_start else visible)
        k, v = k[:, :, -self.sliding_window :], v[:, :, -self.sliding_window :]
        return output, Cache(k, v, k.shape[2] if self.counts_kept else start + new)


def _whole(model: nn.Module, input_ids: Tensor) -> Tensor:
    output: Tensor = model(input_ids)[0]
    return output


def _stepwise(model: nn.Module, input_ids: Tensor) -> Tensor:
    outputs, cache = [], None
    for piece in (input_ids[:, :-2], input_ids[:, -2:-1], input_ids[:, -1:]):
        output, cache = model(piece, cache)
        outputs.append(output)
    return torch.cat(outputs, 1)


def _decoding(model: Decoder) -> Trial:
    example = tokens()
    check = partial(parity.compare_modules, model, model, example, calls=(_whole, _stepwise))
    return Trial(check, lambda: (_whole(model, example), _stepwise(model, example)))


BUGS = (
    Bug(
        "is_causal shows a new token only the first key",
        "https://github.com/pytorch/pytorch/issues/144858",
        lambda faulty: _decoding(Decoder(masks_from_start=faulty)),
    ),
    Bug(
        "positions stall once the cache evicts",
        "https://github.com/rajveer43/VeloxQuant-MLX/issues/389",
        lambda faulty: _decoding(Decoder(counts_kept=faulty)),
    ),
)
