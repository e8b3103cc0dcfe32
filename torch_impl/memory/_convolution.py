"""The layer's causal convolution, over each document's unmasked tokens alone."""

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
    """`recent` holds the inputs before `x`. Also returns the next one."""
    length, gap = x.shape[1], recent.shape[1]
    if mask is None and segment_ids is None:
        line = torch.cat([recent, x], 1)
        return _along(line, taps), line[:, length:].clone()
    # The tokens close up, and a gap of zeros goes before each document.
    mask = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    ends = mask.cumsum(1)
    if segment_ids is not None:
        ends = ends + gap * restarts_of(segment_ids, mask).cumsum(1)
        length = max(1, int(ends.max())) if has_values(ends) else length * (1 + gap)
    sources = sources_of(ends - 1, mask, length)
    line = torch.cat([recent, pick(x, sources, sources >= 0)], 1)
    latest = ends[:, -1:] + torch.arange(gap, device=x.device)
    return pick(_along(line, taps), ends - 1, mask), pick(line, latest, latest >= 0)


def _along(
    line: Float[Tensor, "B taps-1+T D"], taps: Float[Tensor, "taps D"]
) -> Float[Tensor, "B T D"]:
    # As an image one pixel high, channels last: conv1d would transpose it.
    with without_autocast(line):
        kernel = taps.T[:, None, None].to(line.dtype)
        return F.conv2d(line[:, None].permute(0, 3, 1, 2), kernel, groups=len(kernel))[:, :, 0].mT
