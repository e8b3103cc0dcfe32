"""One memory that several kinds of features write to, and the loss that trains it."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from torch_impl._masks import as_mask
from torch_impl._sums import wide_dtype
from torch_impl.memory._network import gradient_factors, read, unit, widen, without_autocast
from torch_impl.memory._packing import pick, unmasked_first
from torch_impl.memory._pairs import PairBatch, Pairs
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
    """One neural memory that several kinds of features share, with a loss that trains it to store them.

    Each kind, such as language or vision, is a named port with its own projections and gate. With `M`
    the network of `memory_scan`, and `unit` scaling a vector to length 1:

        keys(x) = unit(layer_norm(x) W_in)
        read(x) = sigmoid(gate) * (M(keys(x); W) W_out)

    The memory's initial weights, and the learning rate, momentum and decay of a write, are learned.
    Calling the module is the same as calling `write_read_loss`.

    Args:
        ports: Each `Port`, by name.
        dim: The width of the memory's keys and reads.
        depth: The number of the memory's layers.
        hidden: The width of its hidden layers. It defaults to `4 * dim`.

    Examples:
        Five tokens make four pairs with their successors, and one write lowers the error of reading them.

        >>> import torch
        >>> from torch_impl.memory import Port, PortMemory
        >>> memory = PortMemory({"text": Port(12)}, dim=8)
        >>> x, observed = torch.sin(torch.arange(60.0)).reshape(1, 5, 12), torch.ones((1, 5))
        >>> out = memory.write_read_loss({"text": x}, {"text": observed}, state=memory.init_state(1))
        >>> int(out.pairs), bool(out.after < out.before)
        (4, True)
        >>> memory.keys("text", x).shape, memory.read("text", x, out.state).shape
        (torch.Size([1, 5, 8]), torch.Size([1, 5, 12]))

    References:
        Behrouz, Zhong and Mirrokni,
        [Titans: Learning to Memorize at Test Time](https://arxiv.org/abs/2501.00663), 2025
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
        # The logarithm of the learning rate, then the logits of the momentum and the decay.
        self.gates = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initializes the memory's initial weights and the write's gates, but not the ports' submodules.

        Examples:
            >>> from torch_impl.memory import Port, PortMemory
            >>> memory = PortMemory({"text": Port(12)}, dim=8)
            >>> memory.reset_parameters()
            >>> memory.gates.tolist()  # log learning rate, momentum logit, decay logit
            [0.0, 0.0, -8.0]
        """
        self.gates.copy_(torch.tensor(GATE_BIASES))
        for layer, (_, std) in zip(self.initial, self._layers, strict=True):
            layer.normal_(0, std)

    def init_state(self, batch_size: int) -> MemoryState[Tensor]:
        """Creates the state that each example starts from, with the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `MemoryState` with one row for each example.
        """
        return init_state([layer.expand(batch_size, -1, -1) for layer in self.initial])

    def keys(self, port: str, features: Float[Tensor, "B N D"]) -> Float[Tensor, "B N dim"]:
        """Projects a port's features to the memory's keys.

        Args:
            port: The port's name.
            features: `[B, N, width]`.

        Returns:
            Keys of length 1, as `[B, N, dim]` in at least float32.
        """
        check_port(self.ports, port, features, "B")
        with without_autocast(features):
            normalized = _layer_norm(features.to(wide_dtype(self.gates.dtype)))
            return self._projections(port).keys(normalized)

    def read(
        self, port: str, features: Float[Tensor, "B N D"], state: MemoryState[Tensor]
    ) -> Float[Tensor, "B N D"]:
        """Reads the memory through a port, without writing to it.

        Args:
            port: The port's name.
            features: The features to look up, `[B, N, width]`.
            state: The memory to read.

        Returns:
            The gated reads, in the shape and dtype of `features`.
        """
        keys = self.keys(port, features)
        check_read(keys, state)
        with without_autocast(features):
            y = read(keys, state.weights) @ self._projections(port).gated_output()
        return y.to(features.dtype)

    def write_read_loss(
        self,
        features: Mapping[str, Float[Tensor, "B N D"]],
        observed: Mapping[str, Shaped[Tensor, "B N"]],
        pairs: int = PAIRS,
        state: MemoryState[Tensor] | None = None,
    ) -> WriteReadOutput[Tensor]:
        """Writes pairs of features in one gradient step, and returns the error of reading them back.

        A temporal port pairs each observed feature `x` with the next observed one as its target, and a
        static port pairs it with itself. For each example:

            error(W) = mean over its ports of the mean of (read(x) - layer_norm(target))^2
            S = momentum * S - lr * gradient of error(W)
            W = (1 - decay) * W + S

        Gradients flow through the write to every parameter, but not to the features. A port without a
        pair is left out of the mean, and an example without a pair keeps its memory.

        Args:
            features: `[B, N, width]` for each port, by name. A port that is left out is skipped.
            observed: `[B, N]` for each of those ports, 1 for the features that may be written, as from
                `prompt_mask`. The others may hold anything.
            pairs: The most pairs to take from each port of an example. They are evenly spaced.
            state: An earlier write's state, to continue from. It defaults to `init_state`.

        Returns:
            A `WriteReadOutput`, whose `loss` is the mean of `error(W)` after the write.

        Raises:
            ValueError: If `features` names an unknown port, or `observed` lacks one of its ports.
        """
        rows = check_features(self.ports, features, observed, pairs)
        state = self.init_state(rows) if state is None else state
        with without_autocast(self.gates):
            ports = []
            for name, x in features.items():
                x, mask = x.detach(), as_mask(f"observed[{name!r}]", observed[name])
                ports.append(self._select_pairs(name, x, mask, pairs))
            batch = PairBatch(ports)
            check_read(batch.keys, state)
            before = batch.errors(read(batch.keys.detach(), state.weights)).detach()
            state = self._write(batch, state)
            after = batch.errors(read(batch.keys, state.weights))
        examples = batch.counts.any(1).sum().clamp(min=1)
        loss = after.sum() / examples
        return WriteReadOutput(
            loss, before.sum() / examples, loss.detach(), batch.counts.sum(), state, after
        )

    forward = write_read_loss
    """Calling the module is the same as calling `write_read_loss`."""

    def _projections(self, port: str) -> "_Projections":
        return self.projections[port]  # type: ignore[return-value]

    def _select_pairs(
        self, name: str, features: Float[Tensor, "B N D"], observed: Bool[Tensor, "B N"], limit: int
    ) -> Pairs:
        """Up to `limit` evenly spaced pairs of the port's observed features."""
        if not features.shape[1]:
            features = F.pad(features, (0, 0, 0, 1))
            observed = F.pad(observed, (0, 1))
        shift, dtype = int(self.ports[name].temporal), wide_dtype(self.gates.dtype)
        index = torch.arange(min(limit, features.shape[1]), device=features.device)
        candidates = observed.sum(1, keepdim=True) - shift
        count = candidates.clamp(0, limit)
        valid, order = index < count, unmasked_first(observed)
        ranks = index * (candidates - 1) // (count - 1).clamp(min=1)
        keys, values = (
            _layer_norm(pick(features, pick(order, ranks + offset, valid), valid).to(dtype))
            for offset in (0, shift)
        )
        projections = self._projections(name)
        return Pairs(projections.keys(keys), values, valid, projections.gated_output())

    def _write(self, batch: PairBatch, state: MemoryState[Tensor]) -> MemoryState[Tensor]:
        """One gradient step on `batch.errors`. An example without a pair keeps its memory."""
        has_pair = batch.counts.any(1)
        gates, has_pair = widen(self.gates), has_pair[:, None, None]
        lr, momentum, decay = gates[0].exp(), gates[1].sigmoid(), gates[2].sigmoid()
        updates = gradient_factors(batch.keys, state.weights, lambda out: -lr * batch.gradient(out))
        next_momentum = [
            torch.baddbmm(torch.where(has_pair, momentum, 1) * s, inputs.mT, errors)
            for s, inputs, errors in zip(
                state.momentum, updates.inputs, updates.errors, strict=True
            )
        ]
        weights = [
            torch.addcmul((1 - decay * has_pair) * w, s, has_pair.to(s.dtype))
            for w, s in zip(state.weights, next_momentum, strict=True)
        ]
        return state._replace(weights=weights, momentum=next_momentum, chunk_start=list(weights))


class _Projections(nn.Module):
    """One port's projections into and out of the memory, and its gate."""

    def __init__(self, port: Port, dim: int) -> None:
        super().__init__()
        self._output_std = port.output_deviation(dim)
        self.input = nn.Parameter(torch.empty(port.width, dim))
        self.output = nn.Parameter(torch.empty(dim, port.width))
        self.gate = nn.Parameter(torch.empty(port.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.input, 0, len(self.input) ** -0.5)
        nn.init.normal_(self.output, 0, self._output_std)
        nn.init.zeros_(self.gate)

    def keys(self, normalized: Float[Tensor, "B N D"]) -> Float[Tensor, "B N dim"]:
        return unit(normalized @ widen(self.input))

    def gated_output(self) -> Float[Tensor, "dim D"]:
        return widen(self.output) * widen(self.gate).sigmoid()


def _layer_norm(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[-1:], eps=LAYER_NORM_EPSILON)
