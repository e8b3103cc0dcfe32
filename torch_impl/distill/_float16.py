"""Keeps the logits' gradient within float16's range, whatever the weights.

The divisor and any loss scale apply only afterwards, so as it comes it may underflow or overflow.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

_PEAK_EXPONENT, _LEAST_EXPONENT = 15, -100


class Scaling:
    """By powers of two, which round nothing.

    Args:
        sums: The gradients that add up over the rows. Until `finish_`, they count in a unit that
            follows the largest row so far.
    """

    def __init__(self, sums: Iterable[Tensor]) -> None:
        self._sums, self._unit = list(sums), torch.zeros(())

    def normalize_(self, gradient: Float[Tensor, "C V"]) -> tuple[Tensor, Tensor]:
        """Scales each row up to the range's top. Returns its factor: as it is, and in the sums' unit."""
        peaks = gradient.new_zeros(len(gradient))
        if gradient.shape[1]:
            peaks = torch.linalg.vector_norm(gradient, torch.inf, -1)
        scales = (peaks.log2().ceil().clamp(min=_LEAST_EXPONENT) - _PEAK_EXPONENT).exp2()[:, None]
        gradient.div_(scales)
        unit = torch.maximum(scales.max(), self._unit)
        for total in self._sums:
            total.mul_(self._unit / unit)
        self._unit = unit
        return scales, scales / unit

    def finish_(self) -> None:
        for total in self._sums:
            total.mul_(self._unit)
