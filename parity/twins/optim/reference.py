"""The same run on `torch.optim.AdamW` with explicit groups, and statistics from copies."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from parity.twins.optim.problem import LEARNING_RATE, STEPS, logits, uses_gate

# name: (parameter, learning rate scale, decay, warm-up)
_GROUPS = {
    "shared/embedding": ("embed.weight", 1, 0.1, 1),
    "slab0/attn": ("layers.0.attn.weight", 0.5, 0.1, 1),
    "slab0/mlp": ("layers.0.mlp.up.weight", 1, 0.1, 1),
    "slab0/mlp@layers.0.mlp.gate": ("layers.0.mlp.gate.weight", 3, 0.1, 1),
    "slab0/norm": ("layers.0.norm.weight", 1, 0, 20),
    "slab0/bias": ("layers.0.mlp.up.bias", 1, 0, 1),
    "slab1/attn": ("layers.1.attn.weight", 1, 0.1, 1),
    "slab1/mlp": ("layers.1.mlp.up.weight", 2, 0.1, 1),
    "slab1/norm": ("layers.1.norm.weight", 2, 0, 20),
    "slab1/bias": ("layers.1.mlp.up.bias", 2, 0, 1),
}


def backward(weights: dict[str, Any], tokens: Tensor, labels: Tensor, step: int) -> None:
    def gate(x: Tensor) -> Any:
        return x + torch.tanh(x @ weights["layers.0.mlp.gate.weight"]) if uses_gate(step) else x

    scores = logits(weights, tokens[step], gate, torch.tanh)
    torch.nn.functional.cross_entropy(scores, labels[step]).backward()


def train_by_hand(start: dict[str, Tensor], tokens: Tensor, labels: Tensor) -> Any:
    weights = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    groups = [
        {"params": [weights[name]], "weight_decay": decay} for name, _, decay, _ in _GROUPS.values()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), foreach=False)
    rows = {name: [entry[0]] for name, entry in _GROUPS.items()}
    for name, (parameter, *_) in _GROUPS.items():
        rows.setdefault(name.partition("/")[0], []).append(parameter)
    for name, (parameter, *_) in _GROUPS.items():
        rows.setdefault(re.split("[/@]", name)[1], []).append(parameter)

    history = []
    for step in range(STEPS):
        lr = LEARNING_RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        for group, (_, scale, _, warmup) in zip(
            optimizer.param_groups, _GROUPS.values(), strict=True
        ):
            group["lr"] = lr * scale * min(1, (step + 1) / warmup)
        optimizer.zero_grad()
        backward(weights, tokens, labels, step)
        if step < 50:
            weights["layers.1.attn.weight"].grad = None
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        optimizer.step()
        history.append([_statistics(weights, before, names) for names in rows.values()])
    return weights, torch.tensor(history)


def _statistics(
    weights: dict[str, Any], before: dict[str, Tensor], names: list[str]
) -> list[float]:
    old, new = (
        torch.cat([side[name].detach().flatten() for name in names]) for side in (before, weights)
    )
    grads = [weights[name].grad.flatten() for name in names if weights[name].grad is not None]
    return [
        float(torch.cat(grads).norm()) if grads else 0.0,
        float(new.norm()),
        float((new - old).abs().sum() / new.abs().sum()),
        float((new - old).norm() / old.norm()),
    ]
