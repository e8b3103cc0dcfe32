"""Keeps the logits' gradient within float16's range, whatever the weights.

The divisor and any loss scale are applied later, so the raw gradient could underflow or overflow.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

_TARGET_EXPONENT, _MIN_EXPONENT = 15, -100


def row_scales(d_logits: Float[Tensor, "C V"]) -> Float[Tensor, "C 1"]:
    """Returns powers of two. Dividing by them is exact, and brings each row's maximum near 2^15."""
    row_max = d_logits.new_zeros(len(d_logits))
    if d_logits.shape[1]:
        row_max = torch.linalg.vector_norm(d_logits, torch.inf, -1)
    return (row_max.log2().ceil().clamp(min=_MIN_EXPONENT) - _TARGET_EXPONENT).exp2()[:, None]


class ScaledSums:
    """Gradients that accumulate in place over the chunks, divided by the largest row scale so far."""

    def __init__(self, sums: Iterable[Tensor | None]) -> None:
        self._sums = [total for total in sums if total is not None]
        self._scale = torch.zeros(())

    def rescale_(self, scales: Float[Tensor, "C 1"]) -> Float[Tensor, "C 1"]:
        """Raises the sums' scale to cover a chunk's `scales`, and returns those relative to it."""
        scale = torch.maximum(scales.max(), self._scale)
        for total in self._sums:
            total.mul_(self._scale / scale)
        self._scale = scale
        return scales / scale

    def unscale_(self) -> None:
        for total in self._sums:
            total.mul_(self._scale)
