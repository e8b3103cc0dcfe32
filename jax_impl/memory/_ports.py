"""One memory that several kinds of features write to, and the loss that trains it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import gradient_factors, read, unit, widen
from jax_impl.memory._packing import pick, unmasked_first
from jax_impl.memory._pairs import PairBatch, Pairs
from jax_impl.memory._parameters import normal
from jax_impl.memory._state import init_state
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


class PortMemory(nnx.Module):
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
        rngs: The random streams. Its `params` stream initializes the parameters.
        param_dtype: The parameters' dtype.

    Examples:
        Five tokens make four pairs with their successors, and one write lowers the error of reading them.

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_impl.memory import Port, PortMemory
        >>> memory = PortMemory({"text": Port(12)}, dim=8, rngs=nnx.Rngs(0))
        >>> x, observed = jnp.sin(jnp.arange(60.0)).reshape(1, 5, 12), jnp.ones((1, 5))
        >>> write = nnx.jit(lambda m, state: m.write_read_loss({"text": x}, {"text": observed}, 8, state))
        >>> out = write(memory, memory.init_state(1))
        >>> int(out.pairs), bool(out.after < out.before)
        (4, True)
        >>> memory.keys("text", x).shape, memory.read("text", x, out.state).shape
        ((1, 5, 8), (1, 5, 12))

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
        rngs: nnx.Rngs,
        param_dtype: Any = jnp.float32,
    ) -> None:
        check_ports(ports, dim)
        self._ports = tuple(ports.items())
        self.projections = nnx.Dict(
            {name: _Projections(port, dim, rngs, param_dtype) for name, port in ports.items()}
        )
        self.initial = nnx.List(
            [
                normal(rngs, shape, std, param_dtype)
                for shape, std in initial_layers(dim, depth, hidden)
            ]
        )
        # The logarithm of the learning rate, then the logits of the momentum and the decay.
        self.gates = nnx.Param(jnp.array(GATE_BIASES, param_dtype))

    @property
    def ports(self) -> dict[str, Port]:
        """Each `Port`, by name."""
        return dict(self._ports)

    def init_state(self, batch_size: int) -> MemoryState[Array]:
        """Creates the state that each example starts from, with the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `MemoryState` with one row for each example.
        """
        return init_state([jax.lax.broadcast(layer[...], [batch_size]) for layer in self.initial])

    def keys(self, port: str, features: Float[Array, "B N D"]) -> Float[Array, "B N dim"]:
        """Projects a port's features to the memory's keys.

        Args:
            port: The port's name.
            features: `[B, N, width]`.

        Returns:
            Keys of length 1, as `[B, N, dim]` in at least float32.
        """
        check_port(self.ports, port, features, "B")
        keys: Array = self.projections[port].keys(_layer_norm(features))
        return keys

    def read(
        self, port: str, features: Float[Array, "B N D"], state: MemoryState[Array]
    ) -> Float[Array, "B N D"]:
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
        y: Array = read(keys, state.weights) @ self.projections[port].gated_output()
        return y.astype(jnp.result_type(features))

    def write_read_loss(
        self,
        features: Mapping[str, Float[Array, "B N D"]],
        observed: Mapping[str, Shaped[Array, "B N"]],
        pairs: int = PAIRS,
        state: MemoryState[Array] | None = None,
    ) -> WriteReadOutput[Array]:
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
                It is static under `jit`.
            state: An earlier write's state, to continue from. It defaults to `init_state`.

        Returns:
            A `WriteReadOutput`, whose `loss` is the mean of `error(W)` after the write.

        Raises:
            ValueError: If `features` names an unknown port, or `observed` lacks one of its ports.
        """
        rows = check_features(self.ports, features, observed, pairs)
        state = self.init_state(rows) if state is None else state
        ports = []
        for name, x in features.items():
            x = nan_if_bad(jax.lax.stop_gradient(x), observed[name])
            mask = as_mask(f"observed[{name!r}]", observed[name])
            ports.append(self._select_pairs(name, x, mask, pairs))
        check_read(ports[0].keys, state)
        batch = PairBatch(ports)
        before = batch.errors([read(port.keys, state.weights) for port in ports])
        state = self._write(batch, state)
        after = batch.errors([read(port.keys, state.weights) for port in ports])
        examples = jnp.maximum(jnp.count_nonzero(batch.port_counts), 1).astype(after.dtype)
        loss = after.sum() / examples
        count = jnp.stack([port.valid.sum() for port in ports]).sum()
        metrics = jax.lax.stop_gradient((before.sum() / examples, loss))
        return WriteReadOutput(loss, *metrics, count, state, after)

    __call__ = write_read_loss
    """Calling the module is the same as calling `write_read_loss`."""

    def _select_pairs(
        self, name: str, features: Float[Array, "B N D"], observed: Bool[Array, "B N"], limit: int
    ) -> Pairs:
        """Up to `limit` evenly spaced pairs of the port's observed features."""
        if not features.shape[1]:
            features = jnp.pad(features, ((0, 0), (0, 1), (0, 0)))
            observed = jnp.pad(observed, ((0, 0), (0, 1)))
        shift, order = int(self.ports[name].temporal), unmasked_first(observed)
        candidates = observed.sum(axis=1, keepdims=True) - shift
        index = jnp.arange(min(limit, features.shape[1]))[None]
        ranks = index * (candidates - 1) // jnp.maximum(jnp.minimum(candidates, limit) - 1, 1)
        valid = index < candidates
        keys, values = (
            _layer_norm(pick(features, pick(order, shifted, valid), valid))
            for shifted in (ranks, ranks + shift)
        )
        projections = self.projections[name]
        return Pairs(projections.keys(keys), values, valid, projections.gated_output())

    def _write(self, batch: PairBatch, state: MemoryState[Array]) -> MemoryState[Array]:
        """One gradient step on `batch.errors`. An example without a pair keeps its memory."""
        log_lr, momentum_logit, decay_logit = widen(self.gates[...])
        # Dividing the learning rate averages the gradient over the ports.
        lr = jnp.exp(log_lr) / jnp.maximum(batch.port_counts, 1).astype(log_lr.dtype)
        lr = lr[:, None, None]
        next_momentum = [jax.nn.sigmoid(momentum_logit) * s for s in state.momentum]
        for port in batch.ports:
            grads = gradient_factors(port.keys, state.weights, partial(batch.gradient, port=port))
            next_momentum = [
                s - jnp.einsum("bni,bno->bio", inputs, lr * errors)
                for s, inputs, errors in zip(next_momentum, grads.inputs, grads.errors, strict=True)
            ]
        weights = [
            jax.nn.sigmoid(-decay_logit) * w + s
            for w, s in zip(state.weights, next_momentum, strict=True)
        ]
        has_pair = batch.port_counts[:, None, None] > 0
        weights, next_momentum = jax.tree.map(
            partial(jnp.where, has_pair), (weights, next_momentum), (state.weights, state.momentum)
        )
        return state._replace(
            weights=weights, momentum=next_momentum, chunk_start=[x.copy() for x in weights]
        )


class _Projections(nnx.Module):
    """One port's projections into and out of the memory, and its gate."""

    def __init__(self, port: Port, dim: int, rngs: nnx.Rngs, dtype: Any) -> None:
        self.input = normal(rngs, (port.width, dim), port.width**-0.5, dtype)
        self.output = normal(rngs, (dim, port.width), port.output_deviation(dim), dtype)
        self.gate = nnx.Param(jnp.zeros(port.width, dtype))

    def keys(self, normalized: Float[Array, "B N D"]) -> Float[Array, "B N dim"]:
        return unit(normalized @ widen(self.input[...]))

    def gated_output(self) -> Float[Array, "dim D"]:
        return widen(self.output[...]) * jax.nn.sigmoid(widen(self.gate[...]))[None]


def _layer_norm(features: Array) -> Array:
    centered = widen(features) - widen(features).mean(axis=-1, keepdims=True)
    return centered * jax.lax.rsqrt(
        jnp.mean(centered**2, axis=-1, keepdims=True) + LAYER_NORM_EPSILON
    )
