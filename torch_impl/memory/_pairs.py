"""The key-value pairs that a `PortMemory` writes, and the error of reading them."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


class Pairs(NamedTuple):
    """One port's keys and the values that they should read."""

    keys: Float[Tensor, "B pairs dim"]
    values: Float[Tensor, "B pairs D"]
    valid: Bool[Tensor, "B pairs"]  # false for padding
    output: Float[Tensor, "dim D"]  # the port's gated output projection

    def residuals(self, reads: Float[Tensor, "B pairs dim"]) -> Float[Tensor, "B pairs D"]:
        return reads @ self.output - self.values


class PairBatch:
    """All ports' pairs. The memory reads them in one product, so their keys are concatenated.

    Attributes:
        counts: `[B, ports]`, the number of valid pairs.
    """

    def __init__(self, ports: list[Pairs]) -> None:
        self.ports = ports
        self.counts: Int[Tensor, "B ports"] = torch.stack([port.valid.sum(1) for port in ports], 1)
        self.keys = torch.cat([port.keys for port in ports], 1)
        divisors = (self.counts * (self.counts > 0).sum(1, keepdim=True)).clamp(min=1)
        # Each squared residual's weight in its example's error.
        self._scales = [
            (port.valid.to(self.keys.dtype) / (divisor[:, None] * port.values.shape[-1]))[..., None]
            for port, divisor in zip(ports, divisors.unbind(1), strict=True)
        ]

    def errors(self, reads: Float[Tensor, "B pairs dim"]) -> Float[Tensor, "B"]:
        """The mean squared residual, averaged over the ports that have a pair."""
        by_port = zip(self._residuals(reads), self._scales, strict=True)
        return torch.stack([(scale * x.square()).sum((1, 2)) for x, scale in by_port]).sum(0)

    def gradient(self, reads: Float[Tensor, "B pairs dim"]) -> Float[Tensor, "B pairs dim"]:
        """The gradient of `errors` with respect to `reads`."""
        by_port = zip(self._residuals(reads), self._scales, self.ports, strict=True)
        return torch.cat([2 * scale * (x @ port.output.T) for x, scale, port in by_port], 1)

    def _residuals(self, reads: Float[Tensor, "B pairs dim"]) -> list[Tensor]:
        by_port = reads.split([port.keys.shape[1] for port in self.ports], 1)
        return [port.residuals(x) for port, x in zip(self.ports, by_port, strict=True)]
