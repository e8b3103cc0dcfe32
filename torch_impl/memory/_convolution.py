"""The layer's causal depthwise convolution, which sees only a document's unmasked tokens."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_impl._masks import has_values
from torch_impl.memory._network import without_autocast
from torch_impl.memory._packing import pick, restarts_of, sources_of


def convolve(
    x: Float[Tensor, "B T D"],
    taps: Float[Tensor, "taps D"],
    recent: Float[Tensor, "B taps-1 D"],
    mask: Bool[Tensor, "B T"] | None,
    segment_ids: Int[Tensor, "B T"] | None,
) -> tuple[Float[Tensor, "B T D"], Float[Tensor, "B taps-1 D"]]:
    """Returns the output and the next `recent`, which holds the inputs that precede `x`."""
    length, context = x.shape[1], recent.shape[1]
    if mask is None and segment_ids is None:
        padded = torch.cat([recent, x], 1)
        return _depthwise(padded, taps), padded[:, length:].clone()
    # Compact the unmasked tokens, and insert `context` zeros before each document.
    mask = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    counts = mask.cumsum(1)
    if segment_ids is not None:
        counts = counts + context * restarts_of(segment_ids, mask).cumsum(1)
        length = max(1, int(counts.max())) if has_values(counts) else length * (1 + context)
    sources = sources_of(counts - 1, mask, length)
    padded = torch.cat([recent, pick(x, sources, sources >= 0)], 1)
    last_inputs = counts[:, -1:] + torch.arange(context, device=x.device)
    y = pick(_depthwise(padded, taps), counts - 1, mask)
    return y, pick(padded, last_inputs, last_inputs >= 0)


def _depthwise(
    padded: Float[Tensor, "B taps-1+T D"], taps: Float[Tensor, "taps D"]
) -> Float[Tensor, "B T D"]:
    # It runs as a channels-last image that is one pixel high, because conv1d would transpose it.
    with without_autocast(padded):
        kernel = taps.T[:, None, None].to(padded.dtype)
        return F.conv2d(padded[:, None].permute(0, 3, 1, 2), kernel, groups=len(kernel))[:, :, 0].mT
