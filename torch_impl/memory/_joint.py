"""Adds the memory's losses to a supervised loss."""

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from torch_impl._masks import as_mask, has_values
from torch_impl._sums import wide_dtype
from twinspec.checks import check_array
from twinspec.distill import NO_LABEL
from twinspec.memory import LOSS_WEIGHT, bad_count, check_joint


def prompt_mask(
    labels: Int[Tensor, "B T"], attention_mask: Shaped[Tensor, "B T"] | None = None
) -> Bool[Tensor, "B T"]:
    """The attended positions before the first label. An example without a label has none.

    Example:
        >>> prompt_mask(torch.tensor([[-100, -100, 7, -100], [-100] * 4])).int().tolist()
        [[1, 1, 0, 0], [0, 0, 0, 0]]
    """
    check_array("labels", labels, "integer", ("B", "T"), empty=True)
    check_array("attention_mask", attention_mask, "any", tuple(labels.shape))
    attended = (
        torch.ones_like(labels, dtype=torch.bool)
        if attention_mask is None
        else as_mask("attention_mask", attention_mask)
    )
    labelled = (labels != NO_LABEL) & attended
    return attended & (labelled.cumsum(1) == 0) & labelled.any(1, keepdim=True)


def joint_loss(
    supervised: Float[Tensor, ""],
    memory: Float[Tensor, "B"],
    tokens: Int[Tensor, "B"],
    *,
    num_items_in_batch: Tensor | float | None = None,
    weight: float = LOSS_WEIGHT,
) -> Float[Tensor, ""]:
    """`supervised + weight * sum(memory * tokens) / num_items_in_batch`, which adds over micro-batches.

    Args:
        memory: The sum of the write/read loss's and the reader's `per_example`.
        tokens: Each example's supervised tokens.
        num_items_in_batch: Those of the whole step, over the number of ranks; by default this batch's.
    """
    check_joint(supervised, memory, tokens, weight)
    memory = torch.where(tokens > 0, memory, 0).to(wide_dtype(memory.dtype))
    total = torch.as_tensor(
        tokens.sum() if num_items_in_batch is None else num_items_in_batch,
        dtype=memory.dtype,
        device=memory.device,
    )
    is_valid = ((total > 0) & total.isfinite()) | ((total == 0) & (tokens == 0).all())
    if num_items_in_batch is not None and has_values(total) and not is_valid:
        raise bad_count(total.item())
    divisor = torch.where(is_valid, torch.where(total > 0, total, 1), torch.nan)
    return supervised + weight * (memory * tokens).sum() / divisor
