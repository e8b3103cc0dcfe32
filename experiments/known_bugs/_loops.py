"""The model, the batches and the plain loop that the bugs in training are compared with."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import parity
from experiments.known_bugs._bug import Trial, on_models
from experiments.known_bugs._layers import VOCABULARY, WIDTH, tokens

STEPS, ROWS, RATE, MAX_NORM, IGNORED = 4, 4, 0.1, 1.0, -100

Batch = tuple[Tensor, Tensor]


def language_model() -> nn.Module:
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Tanh(), nn.Linear(WIDTH, VOCABULARY))


def batches() -> list[Batch]:
    """Rows of up to six labels, as in fine-tuning."""
    input_ids, labels = torch.randint(VOCABULARY, (2, STEPS, ROWS, 6))
    labels[torch.arange(6) >= torch.randint(1, 7, (STEPS, ROWS, 1))] = IGNORED
    return list(zip(input_ids, labels, strict=True))


def summed_loss(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(input_ids).mT, labels, reduction="sum")


def count(labels: Tensor) -> Tensor:
    return (labels != IGNORED).sum()


def optimizer_for(model: nn.Module) -> tuple[torch.optim.SGD, torch.optim.lr_scheduler.LinearLR]:
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 100)


def plain_loop(model: nn.Module, batches: list[Batch]) -> Iterator[nn.Module]:
    optimizer, schedule = optimizer_for(model)
    for input_ids, labels in batches:
        optimizer.zero_grad()
        (summed_loss(model, input_ids, labels) / count(labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        schedule.step()
        yield model


def against_plain_loop(loop: Callable[..., Iterator[Any]]) -> Trial:
    model, loops = language_model(), (plain_loop, loop)
    return on_models(
        parity.compare_training, model, model, tokens(), loops=loops, batches=batches()
    )
