"""The token loss and the model without a memory: one example and one position at a time, unpadded."""

from typing import Any

import torch
from torch import Tensor

from twinspec.models import NORM_EPSILON, ROTARY_BASE, VLMSettings


def token_loss_by_hand(case: dict[str, Any]) -> dict[str, Tensor]:
    logits, tokens, mask = case["logits"], case["tokens"], case["mask"]
    per_position = torch.zeros(tokens.shape, dtype=logits.dtype)
    count = 0
    cross_entropy = z_loss = logits.new_zeros(())
    for row in range(len(tokens)):
        for t in range(tokens.shape[1] - 1):
            if mask[row, t + 1] and tokens[row, t + 1] != -100:
                exps = logits[row, t].exp()
                surprise = -(exps[tokens[row, t + 1]] / exps.sum()).log()
                square = exps.sum().log() ** 2
                per_position[row, t] = (surprise + case["z_weight"] * square).detach()
                cross_entropy = cross_entropy + surprise
                z_loss = z_loss + square
                count = count + 1
    divisor = case["normalizer"] or max(count, 1)
    aux_loss = sum(case["aux_losses"])
    share = 1 if case["normalizer"] is None else count / divisor
    loss = (cross_entropy + case["z_weight"] * z_loss) / divisor
    loss = loss + case["aux_weight"] * aux_loss * share
    parts = {
        "cross_entropy": cross_entropy / divisor,
        "z_loss": z_loss / divisor,
        "aux_loss": aux_loss,
    }
    return parts | {
        "loss": loss,
        "per_position": per_position,
        "weight_sum": logits.new_tensor(count),
    }


def logits_by_hand(
    settings: VLMSettings, params: dict[str, Tensor], batch: dict[str, Tensor]
) -> Tensor:
    """0 at the padding."""
    model = _Model(settings, params)
    table = params["language_model.embedding.weight"]
    logits = table.new_zeros(*batch["tokens"].shape, settings.vocabulary)
    for row, attended in enumerate(batch["attention_mask"]):
        frames = batch["images"][row][batch["image_mask"][row]]
        prefix = [patch for frame in frames for patch in model.patches(frame)]
        stream = prefix + [table[token] for token in batch["tokens"][row][attended]]
        for number in range(settings.slabs):
            stream = model.slab(f"language_model.slabs.{number}", stream)
        for t, x in zip(attended.nonzero()[:, 0], stream[len(prefix) :], strict=True):
            logits[row, t] = model.linear(
                "language_model.head", model.norm("language_model.norm", x)
            )
    return logits


class _Model:
    def __init__(self, settings: VLMSettings, params: dict[str, Tensor]) -> None:
        self._settings, self._params = settings, params

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self._params[f"{name}.weight"] @ x + self._params.get(f"{name}.bias", 0)

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self._params[f"{name}.weight"] * x / ((x * x).mean() + NORM_EPSILON).sqrt()

    def patches(self, frame: Tensor) -> list[Tensor]:
        size = self._settings.patch
        tiles = [tile for strip in frame.split(size, 1) for tile in strip.split(size, 2)]
        found = []
        for tile, position in zip(tiles, self._params["vision_encoder.position"], strict=True):
            x = _silu(self.linear("vision_encoder.patches", tile.flatten()) + position)
            x = _silu(self.linear("projector.up", self.norm("vision_encoder.norm", x)))
            found.append(self.linear("projector.down", x))
        return found

    def slab(self, name: str, stream: list[Tensor]) -> list[Tensor]:
        normed = [self.norm(f"{name}.attn_norm", x) for x in stream]
        found = []
        q, k, v = (
            [self.linear(f"{name}.attn.{p}", x).view(self._settings.heads, -1) for x in normed]
            for p in "qkv"
        )
        for t, x in enumerate(stream):
            shares = torch.stack([_score(q[t], k[s], t - s) for s in range(t + 1)]).exp()
            mixed = (shares[..., None] * torch.stack(v[: t + 1])).sum(0) / shares.sum(0)[:, None]
            x = x + self.linear(f"{name}.attn.out", mixed.flatten())
            gate, up = (
                self.linear(f"{name}.mlp.{p}", self.norm(f"{name}.mlp_norm", x))
                for p in ("gate", "up")
            )
            found.append(x + self.linear(f"{name}.mlp.down", _silu(gate) * up))
        return found


def _score(query: Tensor, key: Tensor, distance: int) -> Tensor:
    """With each half-pair as a complex number, rotary attention depends on the distance alone."""
    width = query.shape[-1]
    angles = query.new_tensor([distance * ROTARY_BASE ** (-n / width) for n in range(0, width, 2)])
    products = torch.complex(*query.chunk(2, -1)) * torch.complex(*key.chunk(2, -1)).conj()
    scores: Tensor = (products * (1j * angles).exp()).real.sum(-1) / width**0.5
    return scores


def _silu(x: Tensor) -> Tensor:
    return x / (1 + (-x).exp())
