"""Counts a step's tokens, and fills in a batch's optional entries."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_impl._masks import as_mask
from torch_impl.devices import float64_device
from torch_impl.training._mesh import gather_over_data
from torch_impl.training._token_loss import next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.training import TokenCounts, check_batch, micro_batches

Batch: TypeAlias = Mapping[str, Any]

_TEXT_KEYS = ("tokens", "mask", "attention_mask")


class LocalCounts(NamedTuple):
    """The counts of one rank's micro-batches. The extremes are over its sequences."""

    sequences: int
    supervised: int
    unpadded: int
    least_unpadded: int
    most_unpadded: int


def count_tokens(
    batches: Batch | Sequence[Batch], mesh: DeviceMesh | None = None
) -> TokenCounts[float]:
    """Count the tokens of a whole step, so that its gradient is that of their mean loss.

    Divide each micro-batch's summed loss by the `normalizer`, add the micro-batches' gradients,
    and average over the data-parallel ranks. Every rank must make this call:

        normalizer = supervised tokens of all micro-batches and ranks / ranks

    Args:
        batches: This rank's batch, or a list of micro-batches.
        mesh: The mesh from `Parallelism`. Without one, all processes count as data-parallel.

    Returns:
        The normalizer and the statistics of the sequences, as Python numbers.

    Examples:
        >>> import torch
        >>> from torch_impl.training import count_tokens
        >>> batches = [{"tokens": torch.tensor([[1, 2, 3]])}, {"tokens": torch.tensor([[4, 5]])}]
        >>> float(count_tokens(batches).normalizer)  # nothing predicts a row's first token
        3.0
    """
    local = local_counts(micro_batches(batches))
    return reduce_counts(gather_over_data(torch.tensor(local), mesh))


def local_counts(batches: Sequence[Batch]) -> LocalCounts:
    texts = [complete_batch({key: batch.get(key) for key in _TEXT_KEYS}) for batch in batches]
    supervised = sum(
        int((next_token_targets(x["tokens"], x["mask"]) != NO_LABEL).sum()) for x in texts
    )
    lengths = [length for x in texts for length in x["attention_mask"].sum(1).tolist() if length]
    least, most = min(lengths, default=0), max(lengths, default=0)
    return LocalCounts(len(lengths), supervised, sum(lengths), least, most)


def reduce_counts(by_rank: Int[Tensor, "ranks 5"]) -> TokenCounts[float]:
    """Combine the `LocalCounts` of all ranks, which come as one row for each."""
    sequences, supervised, unpadded, least, most = by_rank.T.tolist()
    total, rows = sum(supervised), max(sum(sequences), 1)
    shortest = min(filter(None, least), default=0)
    return TokenCounts(
        total / len(by_rank), total, total / rows, sum(unpadded) / rows, shortest, max(most)
    )


def complete_batch(batch: Batch, device: torch.device | None = None) -> dict[str, Any]:
    """Fill in boolean masks, a frame axis on the images, and at least one row.

    Padding neither predicts nor is predicted. An empty batch gets a row of padding, since a rank
    has to run every layer that the others do.
    """
    check_batch(batch)
    result = {key: _to_device(value, device) for key, value in batch.items() if value is not None}

    def mask(name: str, default: Tensor) -> Tensor:
        return as_mask(f"batch[{name!r}]", result.get(name, default))

    tokens = result["tokens"] = result["tokens"].long()
    attended = result["attention_mask"] = mask(
        "attention_mask", torch.ones_like(tokens, dtype=torch.bool)
    )
    result["mask"] = mask("mask", attended) & attended & F.pad(attended, (1, 0))[:, :-1]
    if "images" in result:
        images = result["images"]
        image_mask = mask("image_mask", images.new_ones(images.shape[:-3], dtype=torch.bool))
        result["images"], result["image_mask"] = (
            (images, image_mask) if images.ndim == 5 else (images[:, None], image_mask[:, None])
        )
    if len(tokens):
        return result
    return {
        key: x.new_zeros(1, *x.shape[1:]) if isinstance(x, Tensor) and x.shape[:1] == (0,) else x
        for key, x in result.items()
    }


def _to_device(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor) or device is None:
        return value
    is_too_wide = value.dtype == torch.float64 and float64_device(device) != device
    return (value.float() if is_too_wide else value).to(device)
