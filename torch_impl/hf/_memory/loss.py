"""Combines a memory model's supervised loss with the auxiliary losses of its stores."""

from typing import Any

import torch
from torch import Tensor

from torch_impl.hf._memory.stores import AuxiliaryLosses, Supervision
from torch_impl.memory import joint_loss, prompt_mask
from twinspec.distill import NO_LABEL


def training_loss(
    mean: Any,
    inputs: dict[str, Any],
    auxiliary: AuxiliaryLosses,
    *,
    num_items_in_batch: Any,
    weight: float,
    image_token: int | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the joint loss, and its detached terms with the token counts.

    `mean` is the base model's loss. It is None if the model computed no logits, and the stores
    then supply it.
    """
    supervision, attended = _supervision(inputs, image_token)
    terms = auxiliary(supervision)
    without_logits = terms.pop("supervised", None)
    mean = without_logits[0] if mean is None and without_logits is not None else mean
    tokens = (supervision.labels[:, 1:] != NO_LABEL).sum(1)
    count = tokens.sum()
    total = count if num_items_in_batch is None else num_items_in_batch
    total = torch.as_tensor(total).reshape(()).to(mean)
    mean = torch.where(count > 0, mean, 0)  # the mean over no labels is NaN
    parts = {"supervised": mean.detach()} | {
        name: (x.detach() * tokens).sum() / count.clamp(min=1) for name, x in terms.items()
    }
    loss = joint_loss(
        # Rescaled here, because not every model accepts `num_items_in_batch`.
        mean * (count / torch.where(total > 0, total, 1)),
        sum(terms.values(), mean.new_zeros(len(tokens))),
        tokens,
        num_items_in_batch=total,
        weight=weight,
    )
    return loss, parts | {"supervised_tokens": count, "tokens": attended.sum()}


def _supervision(inputs: dict[str, Any], image_token: int | None) -> tuple[Supervision, Tensor]:
    """Returns the role of each position, and the boolean attention mask of the labelled span."""
    labels, mask = inputs["labels"], inputs.get("attention_mask")
    attended = torch.ones_like(labels) != 0 if mask is None else mask[:, -labels.shape[1] :] != 0
    if (positions := inputs.get("position_ids")) is not None:
        restarts = (positions.diff() < 0) & attended[:, 1:] & attended[:, :-1]
        if restarts.any():
            raise ValueError(
                "position_ids start again within a row; the memory takes no packed sequences"
            )
    image = torch.zeros_like(attended)
    if image_token is not None and "input_ids" in inputs:
        image = inputs["input_ids"] == image_token
    answers = (labels != NO_LABEL) & attended
    return Supervision(prompt_mask(labels, attended), answers, image, labels), attended
