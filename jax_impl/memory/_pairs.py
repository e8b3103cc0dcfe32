"""The key-value pairs that a `PortMemory` writes, and the error of reading them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Pairs(NamedTuple):
    """One port's keys and the values that they should read."""

    keys: Float[Array, "B pairs dim"]
    values: Float[Array, "B pairs D"]
    valid: Bool[Array, "B pairs"]  # false for padding
    output: Float[Array, "dim D"]  # the port's gated output projection

    def residuals(self, reads: Float[Array, "B pairs dim"]) -> Float[Array, "B pairs D"]:
        return reads @ self.output - self.values


class PairBatch:
    """All ports' pairs. The memory reads them one port at a time.

    Attributes:
        port_counts: `[B]`, the number of ports that have a valid pair.
    """

    def __init__(self, ports: list[Pairs]) -> None:
        self.ports = ports
        has_pair = jnp.stack([port.valid.any(axis=1) for port in ports])
        self.port_counts: Int[Array, "B"] = has_pair.sum(axis=0, dtype=jnp.int32)

    def errors(self, reads: list[Float[Array, "B pairs dim"]]) -> Float[Array, "B"]:
        """The mean squared residual, averaged over the ports that have a pair."""
        by_port = []
        for port, own_reads in zip(self.ports, reads, strict=True):
            residuals = port.residuals(own_reads)
            by_port.append(_mean_terms(residuals * residuals, port.valid).sum(axis=(1, 2)))
        total = jnp.stack(by_port).sum(axis=0)
        return total / jnp.maximum(self.port_counts, 1).astype(total.dtype)

    @staticmethod
    def gradient(reads: Float[Array, "B pairs dim"], port: Pairs) -> Float[Array, "B pairs dim"]:
        """The gradient of one port's mean squared residual with respect to its `reads`."""
        return _mean_terms(2 * port.residuals(reads), port.valid) @ port.output.T


def _mean_terms(
    x: Float[Array, "B pairs D"], valid: Bool[Array, "B pairs"]
) -> Float[Array, "B pairs D"]:
    """Scales `x` so that its sum is the mean over the valid pairs and the channels."""
    count = jnp.maximum(valid.sum(axis=1, dtype=x.dtype), 1) * x.shape[-1]
    return jnp.where(valid[..., None], x, 0) / count[:, None, None]
