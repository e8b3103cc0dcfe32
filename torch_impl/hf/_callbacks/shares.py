"""Weights the micro-batches of a step, so that their mean losses add up to the whole batch's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch import Tensor
from transformers import Trainer

from twinspec.distill import NO_LABEL

CountItems = Callable[[Any], Any]


@dataclass(frozen=True)
class Shares:
    """The factors on the losses of one step. The balancer then averages over the ranks.

    Attributes:
        factors: For each micro-batch, by its `id`, the factor for each term.
        counted: The terms whose labelled items were counted. The rest are shared out by examples.
        unlabelled: The terms of which the whole step has no item.
        given: Whether each of the rest had a loss in the step's first micro-batch.
    """

    factors: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    counted: Collection[str] = ()
    unlabelled: Collection[str] = ()
    given: dict[str, bool] = field(default_factory=dict)

    def apply(self, losses: Mapping[str, Any], batch: Any) -> dict[str, Any]:
        """Returns a micro-batch's parts of the step's losses."""
        parts = dict(losses)
        for name, factor in self.factors.get(id(batch), {}).items():
            if not factor:  # A mean of nothing is NaN, and so may its gradient be.
                parts[name] = None if name in self.unlabelled else 0.0
            elif name in losses:
                self._check_presence(name, losses[name] is not None)
                parts[name] = None if losses[name] is None else losses[name] * factor
        return parts

    def _check_presence(self, name: str, is_given: bool) -> None:
        if name in self.counted and not is_given:
            raise ValueError(f"the loss {name!r} is None, but this batch's count for it is not 0")
        if self.given.setdefault(name, is_given) != is_given:
            raise ValueError(
                f"the loss {name!r} is None in some micro-batches of a step only, so their shares "
                "of its mean must be known beforehand; pass count_items, with 0 for those"
            )


def item_shares(
    batches: Sequence[Any],
    names: Sequence[str],
    count_items: CountItems | None,
    trainer: Trainer,
    *,
    own_loss: bool,
) -> Shares:
    """Returns each micro-batch's factor for each term.

    Raises:
        ValueError: If it matters whether a term is a mean over examples or over labels, and that is
            not known.
    """
    if not batches:
        return Shares()
    if count_items is not None:
        counts = [_by_term(count_items(batch), names) for batch in batches]
    else:
        counts = [[find_batch_size(x) or 1, _labels(x, trainer.model)] for x in batches]
    accelerator = trainer.accelerator
    own = torch.tensor(counts, dtype=torch.float32, device=accelerator.device)
    everyones = accelerator.gather(own).cpu().double()
    shares = everyones / everyones.mean(0).clamp(min=1e-30) / len(batches)
    counted = list(names)
    if count_items is None:
        by_label = [own_loss and name == "loss" for name in names]
        if not (all(by_label) or torch.allclose(shares[:, 0], shares[:, 1])):
            raise ValueError(
                "the micro-batches or ranks of a step differ in their labels per example, so the "
                f"update depends on what {names[by_label.index(False)]!r} is a mean over; pass count_items"
            )
        shares, counted = shares[:, list(map(int, by_label))], list(compress(names, by_label))
    rows = shares.split(len(batches))[accelerator.process_index].tolist()
    factors = {
        id(batch): dict(zip(names, row, strict=True))
        for batch, row in zip(batches, rows, strict=True)
    }
    return Shares(factors, counted, list(compress(names, (shares.sum(0) == 0).tolist())))


def item_counts(
    batch: Any, names: Sequence[str], count_items: CountItems | None, model: Any, *, own_loss: bool
) -> list[float]:
    """Returns how many items each term's loss is a mean over."""
    if count_items is not None:
        return _by_term(count_items(batch), names)
    examples = find_batch_size(batch) or 1
    return [_labels(batch, model) if own_loss and x == "loss" else examples for x in names]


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
