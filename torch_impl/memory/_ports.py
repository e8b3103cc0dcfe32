"""One memory that several kinds of features write to, and the loss that trains it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from torch_impl._masks import as_mask
from torch_impl.memory._network import gradient_factors, read, unit, widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first
from torch_impl.memory._state import init_state
from twinspec.memory import (
    GATE_BIASES,
    LAYER_NORM_EPSILON,
    PAIRS,
    MemoryState,
    Port,
    WriteReadOutput,
    check_features,
    check_port,
    check_ports,
    check_read,
    initial_layers,
)


class PortMemory(nn.Module):
    """A port reads `sigmoid(gate) * M(unit(layer_norm(x) W_in)) W_out`, from a memory that all share.

    Example:
        >>> memory = PortMemory({"language": Port(12), "vision": Port(6, temporal=False)}, dim=8)
        >>> features = {"language": torch.randn(2, 9, 12), "vision": torch.randn(2, 4, 6)}
        >>> out = memory.write_read_loss(features, {"language": torch.ones(2, 9), "vision": torch.ones(2, 4)})
        >>> bool(out.after < out.before), int(out.pairs)
        (True, 24)

    Args:
        depth: The memory's layers.
        hidden: Their inner width; by default `4 * dim`.
    """

    def __init__(
        self,
        ports: Mapping[str, Port],
        dim: int = 128,
        *,
        depth: int = 2,
        hidden: int | None = None,
    ) -> None:
        super().__init__()
        check_ports(ports, dim)
        self.ports = dict(ports)
        self._layers = initial_layers(dim, depth, hidden)
        self.projections = nn.ModuleDict(
            {name: _Projections(port, dim) for name, port in ports.items()}
        )
        self.initial = nn.ParameterList(torch.empty(shape) for shape, _ in self._layers)
        # The rate's logarithm, then the momentum's and the decay's logits.
        self.gates = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Those that belong to no submodule."""
        self.gates.copy_(torch.tensor(GATE_BIASES))
        for layer, (_, deviation) in zip(self.initial, self._layers, strict=True):
            layer.normal_(0, deviation)

    def init_state(self, batch_size: int) -> MemoryState[Tensor]:
        return init_state([layer.expand(batch_size, -1, -1) for layer in self.initial])

    def keys(self, port: str, features: Float[Tensor, "B N D"]) -> Float[Tensor, "B N dim"]:
        check_port(self.ports, port, features, "B")
        with without_autocast(features):
            return self._projections(port).keys(_normalized(features.to(widen(self.gates).dtype)))

    def read(
        self, port: str, features: Float[Tensor, "B N D"], state: MemoryState[Tensor]
    ) -> Float[Tensor, "B N D"]:
        keys = self.keys(port, features)
        check_read(keys, state)
        with without_autocast(features):
            found = read(keys, state.weights) @ self._projections(port).gated_output()
        return found.to(features.dtype)

    def write_read_loss(
        self,
        features: Mapping[str, Float[Tensor, "B N D"]],
        observed: Mapping[str, Shaped[Tensor, "B N"]],
        pairs: int = PAIRS,
        state: MemoryState[Tensor] | None = None,
    ) -> WriteReadOutput[Tensor]:
        """Take one gradient step on the error of reading some observed pairs, and measure it again.

        The error is the mean squared difference between a key's read and the layer-normalised value,
        averaged over an example's ports. The features get no gradient.

        Args:
            features: By port. A port that is left out is skipped.
            observed: Which features may be written, such as `prompt_mask` gives.
            pairs: The most to take from each port, evenly spaced.
            state: An earlier write's, to add to.
        """
        rows = check_features(self.ports, features, observed, pairs)
        state = self.init_state(rows) if state is None else state
        with without_autocast(self.gates):
            found = [
                self._pairs(
                    name,
                    features[name].detach(),
                    as_mask(f"observed[{name!r}]", observed[name]),
                    pairs,
                )
                for name in features
            ]
            counts = torch.stack([port.taken.sum(1) for port in found], 1)
            batch = _Batch(found, counts)
            check_read(batch.keys, state)
            before = batch.errors(read(batch.keys.detach(), state.weights)).detach()
            state = self._write(batch, state, counts.any(1))
            after = batch.errors(read(batch.keys, state.weights))
        examples = counts.any(1).sum().clamp(min=1)
        loss = after.sum() / examples
        return WriteReadOutput(
            loss, before.sum() / examples, loss.detach(), counts.sum(), state, after
        )

    forward = write_read_loss

    def _projections(self, port: str) -> "_Projections":
        return self.projections[port]  # type: ignore[return-value]

    def _pairs(
        self, name: str, features: Tensor, observed: Bool[Tensor, "B N"], most: int
    ) -> "_Pairs":
        if not features.shape[1]:
            features = F.pad(features, (0, 0, 0, 1))
            observed = F.pad(observed, (0, 1))
        offset = int(self.ports[name].temporal)
        numbers = torch.arange(min(most, features.shape[1]), device=features.device)
        candidates = observed.sum(1, keepdim=True) - offset
        count = candidates.clamp(0, most)
        taken, order = numbers < count, unmasked_first(observed)
        ranks = numbers * (candidates - 1) // (count - 1).clamp(min=1)
        keys, values = (
            _normalized(
                pick(features, pick(order, ranks + shift, taken), taken).to(widen(self.gates).dtype)
            )
            for shift in (0, offset)
        )
        projections = self._projections(name)
        return _Pairs(projections.keys(keys), values, taken, projections.gated_output())

    def _write(
        self, batch: "_Batch", state: MemoryState[Tensor], writes: Bool[Tensor, "B"]
    ) -> MemoryState[Tensor]:
        gates, writes = widen(self.gates), writes[:, None, None]
        rate = gates[0].exp()
        momentum = gates[1].sigmoid()
        decay = gates[2].sigmoid()
        inputs, errors, *_ = gradient_factors(
            batch.keys, state.weights, lambda out: -rate * batch.gradient(out)
        )
        # An example without pairs has a gradient of 0, and these gates then leave it as it is.
        moving = [
            torch.baddbmm(torch.where(writes, momentum, 1) * old, x.mT, error)
            for old, x, error in zip(state.momentum, inputs, errors, strict=True)
        ]
        weights = [
            torch.addcmul((1 - decay * writes) * old, step, writes.to(step.dtype))
            for old, step in zip(state.weights, moving, strict=True)
        ]
        return state._replace(weights=weights, momentum=moving, chunk_start=list(weights))


class _Projections(nn.Module):
    def __init__(self, port: Port, dim: int) -> None:
        super().__init__()
        self._deviation = port.output_deviation(dim)
        self.input = nn.Parameter(torch.empty(port.width, dim))
        self.output = nn.Parameter(torch.empty(dim, port.width))
        self.gate = nn.Parameter(torch.empty(port.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.input, 0, len(self.input) ** -0.5)
        nn.init.normal_(self.output, 0, self._deviation)
        nn.init.zeros_(self.gate)

    def keys(self, normalized: Float[Tensor, "B N D"]) -> Float[Tensor, "B N dim"]:
        return unit(normalized @ widen(self.input))

    def gated_output(self) -> Float[Tensor, "dim D"]:
        return widen(self.output) * widen(self.gate).sigmoid()


class _Pairs(NamedTuple):
    keys: Float[Tensor, "B pairs dim"]
    values: Float[Tensor, "B pairs D"]
    taken: Bool[Tensor, "B pairs"]
    output: Float[Tensor, "dim D"]


class _Batch:
    """All ports' pairs in one row for each example, with each squared error's share in the loss."""

    def __init__(self, ports: list[_Pairs], counts: Shaped[Tensor, "B ports"]) -> None:
        self._ports = ports
        self.keys = torch.cat([port.keys for port in ports], 1)
        divisors = (counts * (counts > 0).sum(1, keepdim=True)).clamp(min=1)
        self._shares = [
            (port.taken.to(self.keys.dtype) / (divisor[:, None] * port.values.shape[-1]))[..., None]
            for port, divisor in zip(ports, divisors.unbind(1), strict=True)
        ]

    def errors(self, reads: Float[Tensor, "B pairs dim"]) -> Float[Tensor, "B"]:
        misses = zip(self._misses(reads), self._shares, strict=True)
        return torch.stack([(share * miss.square()).sum((1, 2)) for miss, share in misses]).sum(0)

    def gradient(self, reads: Float[Tensor, "B pairs dim"]) -> Float[Tensor, "B pairs dim"]:
        misses = zip(self._misses(reads), self._shares, self._ports, strict=True)
        return torch.cat([2 * share * (miss @ port.output.T) for miss, share, port in misses], 1)

    def _misses(self, reads: Tensor) -> list[Tensor]:
        parts = reads.split([port.keys.shape[1] for port in self._ports], 1)
        return [
            part @ port.output - port.values for part, port in zip(parts, self._ports, strict=True)
        ]


def _normalized(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[-1:], eps=LAYER_NORM_EPSILON)
