"""Weights the micro-batches of a step, so that their mean losses add up to the whole batch's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch import Tensor
from transformers import Trainer

from twinspec.distill import NO_LABEL

CountItems = Callable[[Any], Any]


def item_shares(
    batches: Sequence[Any],
    names: Sequence[str],
    count_items: CountItems | None,
    trainer: Trainer,
    *,
    own_loss: bool,
) -> list[dict[str, float]]:
    """Returns each micro-batch's factor for each term. The balancer then averages over the ranks.

    Raises:
        ValueError: If it matters whether a term is a mean over examples or over labels, and that is
            not known.
    """
    if not batches:
        return []
    if count_items is not None:
        counts = [_by_term(count_items(batch), names) for batch in batches]
    else:
        counts = [[find_batch_size(x) or 1, _labels(x, trainer.model)] for x in batches]
    accelerator = trainer.accelerator
    own = torch.tensor(counts, dtype=torch.float32, device=accelerator.device)
    everyones = accelerator.gather(own).cpu().double()
    shares = everyones / everyones.mean(0).clamp(min=1e-30) / len(batches)
    if count_items is None:
        by_label = [own_loss and name == "loss" for name in names]
        if not (all(by_label) or torch.allclose(shares[:, 0], shares[:, 1])):
            raise ValueError(
                "the micro-batches or ranks of a step differ in their labels per example, so the "
                f"update depends on what {names[by_label.index(False)]!r} is a mean over; pass count_items"
            )
        shares = shares[:, list(map(int, by_label))]
    rows = shares.split(len(batches))[accelerator.process_index].tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]


def _by_term(counts: Any, names: Sequence[str]) -> list[float]:
    if not isinstance(counts, Mapping):
        return [float(counts)] * len(names)
    if missing := [name for name in names if name not in counts]:
        raise ValueError(f"count_items gave no count for {missing[0]!r}")
    return [float(counts[name]) for name in names]


def _labels(batch: Any, model: Any) -> int:
    """The number of labels that a model of transformers scores, or else of examples."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return int(find_batch_size(batch) or 1)
    is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
    return int(((labels[..., 1:] if is_causal else labels) != NO_LABEL).sum())
