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
    """Marks each example's prompt: the attended positions before its first label.

    Args:
        labels: `[B, T]` token ids, with -100 where there is no label.
        attention_mask: `[B, T]`, 1 for the attended positions. Labels elsewhere are ignored.

    Returns:
        A boolean `[B, T]` mask. It is false throughout for an example without a label.

    Examples:
        >>> import torch
        >>> from torch_impl.memory import prompt_mask
        >>> prompt_mask(torch.tensor([[-100, -100, 7, -100], [-100, -100, -100, -100]])).tolist()
        [[True, True, False, False], [False, False, False, False]]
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
    """Adds the memory's losses to a supervised loss, weighting each example by its number of labels.

        loss = supervised + weight * sum(memory * tokens) / num_items_in_batch

    If `supervised` is divided by the same count, the losses of micro-batches add up to that of the whole
    batch.

    Args:
        supervised: The supervised loss, a scalar.
        memory: Each example's memory loss, `[B]`, such as the sum of `WriteReadOutput.per_example` and
            `ReaderOutput.per_example`. It may hold anything where `tokens` is 0.
        tokens: Each example's number of labels, `[B]`.
        num_items_in_batch: The number of labels in the whole optimizer step, divided by the number of
            data-parallel ranks. It defaults to `sum(tokens)`.
        weight: The weight of the memory's losses.

    Returns:
        The loss, a scalar in at least float32.

    Raises:
        ValueError: If `num_items_in_batch` is negative or not finite, or is 0 while there are labels.
            Under `torch.compile`, the loss is NaN instead.

    Examples:
        This is `1 + 0.05 * (2 * 3 + 4 * 1) / 4`.

        >>> import torch
        >>> from torch_impl.memory import joint_loss
        >>> memory, tokens = torch.tensor([2.0, 4.0]), torch.tensor([3, 1])
        >>> round(joint_loss(torch.tensor(1.0), memory, tokens).item(), 4)
        1.125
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
