"""Trains the draft head in torch."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from experiments.distill_draft._data import DraftBatch
from experiments.distill_draft._head import RATE_SCALES, Frozen, Weights
from torch_impl.distill import DRAFT_POSITION_WEIGHTS, MarkovBias, bucket_loss


def on_device(array: Any) -> Tensor:
    return torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")


def draft(
    weights: Mapping[str, Tensor], frozen: Frozen, hidden: Float[Tensor, "B D"]
) -> Float[Tensor, "B 5 D"]:
    x = (hidden - frozen.mean) / frozen.spread
    change = torch.einsum(
        "bh,jhd->bjd", torch.nn.functional.silu(x @ weights["up"]), weights["down"]
    )
    change = change + weights["gain"] * x[:, None] + weights["shift"]
    return torch.addcmul(hidden[:, None], frozen.spread, change)


class TorchTrainer:
    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None:
        self._weights = {name: on_device(a).clone().requires_grad_() for name, a in weights.items()}
        self._frozen = Frozen(*map(on_device, frozen))
        self._objective = objective
        groups = [{"params": [self._weights[name]], "scale": s} for name, s in RATE_SCALES.items()]
        self._optimizer = torch.optim.Adam(groups, fused=True)

    def step(self, batch: DraftBatch, rate: float) -> float:
        distilling = self._objective != "labels"
        loss = bucket_loss(
            draft(self._weights, self._frozen, on_device(batch.hidden)),
            self._frozen.head,
            batch.teacher if distilling else None,
            markov=MarkovBias(self._weights["embed"], self._weights["proj"], batch.previous),
            labels=batch.labels,
            weights=DRAFT_POSITION_WEIGHTS,
            divergence=self._objective if distilling else "kl",
        ).loss
        self._optimizer.zero_grad()
        loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        self._optimizer.step()
        return loss.item()

    def weights(self) -> Weights:
        return {name: tensor.numpy(force=True) for name, tensor in self._weights.items()}
