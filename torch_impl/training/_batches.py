"""A batch's optional entries, and the count of a step's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_impl._masks import as_mask
from torch_impl.training._mesh import gather_over_data
from torch_impl.training._token_loss import next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.training import TokenCounts, check_batch, micro_batches

Batch: TypeAlias = Mapping[str, Any]

_TEXT = ("tokens", "mask", "attention_mask")


def count_tokens(
    batches: Batch | Sequence[Batch], mesh: DeviceMesh | None = None
) -> TokenCounts[float]:
    """Count a step's tokens, so that its gradient is that of their mean. Every rank must call it.

    Example:
        >>> batches = [{"tokens": torch.tensor([[1, 2, 3]])}, {"tokens": torch.tensor([[4, 5]])}]
        >>> float(count_tokens(batches).normalizer)
        3.0

    Args:
        batches: This rank's batch, or a list of its micro-batches.
        mesh: Without one, all processes count as data-parallel.
    """
    return summarise(gather_over_data(own_counts(micro_batches(batches)), mesh))


def own_counts(batches: Sequence[Batch]) -> Int[Tensor, "6"]:
    """Micro-batches, sequences, supervised and unpadded tokens, and the least and most unpadded."""
    texts = [completed({key: batch.get(key) for key in _TEXT}) for batch in batches]
    supervised = sum(
        int((next_token_targets(x["tokens"], x["mask"]) != NO_LABEL).sum()) for x in texts
    )
    lengths = [length for x in texts for length in x["attention_mask"].sum(1).tolist() if length]
    extremes = min(lengths, default=0), max(lengths, default=0)
    return torch.tensor([len(texts), len(lengths), supervised, sum(lengths), *extremes])


def summarise(by_rank: Int[Tensor, "ranks 6"]) -> TokenCounts[float]:
    _, sequences, supervised, unpadded, least, most = by_rank.T.tolist()
    total, rows = sum(supervised), max(sum(sequences), 1)
    shortest = min(filter(None, least), default=0)
    return TokenCounts(
        total / len(by_rank), total, total / rows, sum(unpadded) / rows, shortest, max(most)
    )


def completed(batch: Batch, device: torch.device | None = None) -> dict[str, Any]:
    """With boolean masks throughout, a frame axis on the images, and at least one row.

    Padding neither predicts nor is predicted. An empty batch gets a row of it, since a rank has to
    run every layer that the others do.
    """
    check_batch(batch)
    found = {key: _placed(value, device) for key, value in batch.items() if value is not None}

    def mask(name: str, default: Tensor) -> Tensor:
        return as_mask(f"batch[{name!r}]", found.get(name, default))

    tokens = found["tokens"] = found["tokens"].long()
    attended = found["attention_mask"] = mask(
        "attention_mask", torch.ones_like(tokens, dtype=torch.bool)
    )
    found["mask"] = mask("mask", attended) & attended & F.pad(attended, (1, 0))[:, :-1]
    if "images" in found:
        images = found["images"]
        shown = mask("image_mask", images.new_ones(images.shape[:-3], dtype=torch.bool))
        found["images"], found["image_mask"] = (
            (images, shown) if images.ndim == 5 else (images[:, None], shown[:, None])
        )
    if len(tokens):
        return found
    return {
        key: x.new_zeros(1, *x.shape[1:]) if isinstance(x, Tensor) and x.shape[:1] == (0,) else x
        for key, x in found.items()
    }


def _placed(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    return value.to(device) if isinstance(value, Tensor) else value
