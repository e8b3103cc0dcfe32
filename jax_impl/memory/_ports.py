"""One memory that several kinds of features write to, and the loss that trains it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import Weights, gradient_factors, read, unit, widen
from jax_impl.memory._packing import pick, unmasked_first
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
    """A port reads `sigmoid(gate) * M(unit(layer_norm(x) W_in)) W_out`, from a memory that all share.

    The arguments are those of `torch_impl.memory.PortMemory`.

    Example:
        >>> memory = PortMemory({"language": Port(12)}, dim=8, rngs=nnx.Rngs(0))
        >>> features = {"language": jax.random.normal(jax.random.key(0), (2, 9, 12))}
        >>> out = memory.write_read_loss(features, {"language": jnp.ones((2, 9), bool)})
        >>> bool(out.after < out.before), int(out.pairs)
        (True, 16)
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
                normal(rngs, shape, deviation, param_dtype)
                for shape, deviation in initial_layers(dim, depth, hidden)
            ]
        )
        # The rate's logarithm, then momentum's and decay's logits.
        self.gates = nnx.Param(jnp.array(GATE_BIASES, param_dtype))

    @property
    def ports(self) -> dict[str, Port]:
        return dict(self._ports)

    def init_state(self, batch_size: int) -> MemoryState[Array]:
        return init_state([jax.lax.broadcast(layer[...], [batch_size]) for layer in self.initial])

    def keys(self, port: str, features: Float[Array, "B N D"]) -> Float[Array, "B N dim"]:
        check_port(self.ports, port, features, "B")
        keys: Array = self.projections[port].keys(_normalized(features))
        return keys

    def read(
        self, port: str, features: Float[Array, "B N D"], state: MemoryState[Array]
    ) -> Float[Array, "B N D"]:
        keys = self.keys(port, features)
        check_read(keys, state)
        found: Array = read(keys, state.weights) @ self.projections[port].gated_output()
        return found.astype(jnp.result_type(features))

    def write_read_loss(
        self,
        features: Mapping[str, Float[Array, "B N D"]],
        observed: Mapping[str, Shaped[Array, "B N"]],
        pairs: int = PAIRS,
        state: MemoryState[Array] | None = None,
    ) -> WriteReadOutput[Array]:
        """Take one gradient step on the error of reading some observed pairs, and measure it again.

        The error is the mean squared difference between a key's read and the layer-normalised value,
        averaged over an example's ports. The features get no gradient. `pairs` is static.
        """
        rows = check_features(self.ports, features, observed, pairs)
        state = self.init_state(rows) if state is None else state
        found = [
            self._pairs(
                name,
                nan_if_bad(jax.lax.stop_gradient(x), observed[name]),
                as_mask(f"observed[{name!r}]", observed[name]),
                pairs,
            )
            for name, x in features.items()
        ]
        check_read(found[0].keys, state)
        is_seen = jnp.stack([port.taken.any(axis=1) for port in found])
        ports = is_seen.sum(axis=0, dtype=jnp.int32)

        def errors(weights: Weights) -> Float[Array, "B"]:
            by_port = jnp.stack([port.error(weights) for port in found])
            return by_port.sum(axis=0) / jnp.maximum(ports, 1).astype(by_port.dtype)

        before = errors(state.weights)
        state = self._write(found, state, ports)
        after = errors(state.weights)
        examples = jnp.maximum(jnp.count_nonzero(ports), 1).astype(after.dtype)
        loss = after.sum() / examples
        count = jnp.stack([port.taken.sum() for port in found]).sum()
        reported = jax.lax.stop_gradient((before.sum() / examples, loss))
        return WriteReadOutput(loss, *reported, count, state, after)

    __call__ = write_read_loss

    def _pairs(
        self, name: str, features: Array, observed: Bool[Array, "B N"], most: int
    ) -> "_Pairs":
        if not features.shape[1]:
            features = jnp.pad(features, ((0, 0), (0, 1), (0, 0)))
            observed = jnp.pad(observed, ((0, 0), (0, 1)))
        order = unmasked_first(observed)
        temporal = int(self.ports[name].temporal)
        n = observed.sum(axis=1, keepdims=True) - temporal
        j = jnp.arange(min(most, features.shape[1]))[None]
        ranks = j * (n - 1) // jnp.maximum(jnp.minimum(n, most) - 1, 1)
        taken = j < n
        keys, values = (
            _normalized(pick(features, pick(order, at, taken), taken))
            for at in (ranks, ranks + temporal)
        )
        projections = self.projections[name]
        return _Pairs(projections.keys(keys), values, taken, projections.gated_output())

    def _write(
        self, found: list["_Pairs"], state: MemoryState[Array], ports: Shaped[Array, "B"]
    ) -> MemoryState[Array]:
        log_rate, momentum, decay = widen(self.gates[...])
        rate = (jnp.exp(log_rate) / jnp.maximum(ports, 1).astype(log_rate.dtype))[:, None, None]
        moving = [jax.nn.sigmoid(momentum) * old for old in state.momentum]
        for port in found:
            factors = zip(
                moving, *gradient_factors(port.keys, state.weights, port.gradient), strict=True
            )
            moving = [s - jnp.einsum("bni,bno->bio", x, rate * error) for s, x, error in factors]
        weights = [
            jax.nn.sigmoid(-decay) * old + s for old, s in zip(state.weights, moving, strict=True)
        ]
        keep_idle = partial(jnp.where, ports[:, None, None] > 0)
        weights, moving = jax.tree.map(
            keep_idle, (weights, moving), (state.weights, state.momentum)
        )
        return state._replace(
            weights=weights, momentum=moving, chunk_start=[x.copy() for x in weights]
        )


class _Projections(nnx.Module):
    def __init__(self, port: Port, dim: int, rngs: nnx.Rngs, dtype: Any) -> None:
        self.input = normal(rngs, (port.width, dim), port.width**-0.5, dtype)
        self.output = normal(rngs, (dim, port.width), port.output_deviation(dim), dtype)
        self.gate = nnx.Param(jnp.zeros(port.width, dtype))

    def keys(self, normalized: Float[Array, "B N D"]) -> Float[Array, "B N dim"]:
        return unit(normalized @ widen(self.input[...]))

    def gated_output(self) -> Float[Array, "dim D"]:
        return widen(self.output[...]) * jax.nn.sigmoid(widen(self.gate[...]))[None]


class _Pairs(NamedTuple):
    keys: Float[Array, "B pairs dim"]
    values: Float[Array, "B pairs D"]
    taken: Bool[Array, "B pairs"]
    output: Float[Array, "dim D"]

    def error(self, weights: Weights) -> Float[Array, "B"]:
        misses = read(self.keys, weights) @ self.output - self.values
        return self._over_count(misses * misses).sum(axis=(1, 2))

    def gradient(self, reads: Float[Array, "B pairs dim"]) -> Float[Array, "B pairs dim"]:
        return self._over_count(2 * (reads @ self.output - self.values)) @ self.output.T

    def _over_count(self, x: Float[Array, "B pairs D"]) -> Float[Array, "B pairs D"]:
        count = jnp.maximum(self.taken.sum(axis=1, dtype=x.dtype), 1) * x.shape[-1]
        return jnp.where(self.taken[..., None], x, 0) / count[:, None, None]


def _normalized(features: Array) -> Array:
    centred = widen(features) - widen(features).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(
        jnp.mean(centred**2, axis=-1, keepdims=True) + LAYER_NORM_EPSILON
    )
