"""The memory as a sequence layer."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import unit, widen
from jax_impl.memory._packing import pick, unmasked_first
from jax_impl.memory._parameters import normal
from jax_impl.memory._scan import memory_scan
from jax_impl.memory._state import init_state
from twinspec.memory import GATE_BIASES, LayerSettings, MemoryState, check_layer


class NeuralMemory(nnx.Module):
    """A causal layer that remembers at a constant cost for each token. `LayerSettings` lists the options.

        q, k, v = unit(conv(x W_qkv)), for each head
        rate, momentum, decay = sigmoid(x W_gates + bias)
        lr = rate * max_rate * (1 - momentum) / chunk_size
        y = (rms_norm(memory_scan(q, k, v)) * sigmoid(x W_gate + bias)) W_out

    Example:
        >>> layer = NeuralMemory(8, heads=2, chunk_size=4, rngs=nnx.Rngs(0))
        >>> y, state = layer(jnp.ones((3, 10, 8)))
        >>> y.shape, state.position.tolist()
        ((3, 10, 8), [2, 2, 2, 2, 2, 2])
    """

    def __init__(
        self, dim: int, *, rngs: nnx.Rngs, param_dtype: Any = jnp.float32, **options: Any
    ) -> None:
        self.settings = settings = LayerSettings(dim=dim, **options)
        spread = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # as in torch
        linear = partial(nnx.Linear, dim, kernel_init=spread, param_dtype=param_dtype, rngs=rngs)
        self.qkv = linear(3 * dim, use_bias=False)
        # Keys start as the queries' projection, so that a token finds where it stood before.
        parts = self.qkv.kernel[...].reshape(dim, settings.heads, 3, -1)
        self.qkv.kernel[...] = parts.at[:, :, 1].set(parts[:, :, 0]).reshape(dim, -1)
        mean, deviation = settings.first_taps
        self.taps = normal(rngs, (settings.conv_size, 3 * dim), deviation, param_dtype)
        self.taps[...] += mean
        self.gates = linear(3 * settings.heads, use_bias=False)
        self.gate_bias = nnx.Param(jnp.array([GATE_BIASES] * settings.heads, param_dtype))
        self.initial = nnx.List(
            [
                normal(rngs, (settings.heads, *shape), deviation, param_dtype)
                for shape, deviation in settings.layers()
            ]
        )
        self.output_gate = linear(dim)
        self.output = linear(dim, use_bias=False)

    def init_state(self, batch_size: int) -> MemoryState[Array]:
        """The learned initial memories. Example `b`'s head `h` is row `b * heads + h`."""
        state = init_state([jnp.tile(layer[...], (batch_size, 1, 1)) for layer in self.initial])
        shape = len(state.position), self.settings.conv_size - 1, 3 * self.settings.head_dim
        return state._replace(recent=jnp.zeros(shape, state.weights[0].dtype))

    def __call__(
        self,
        x: Float[Array, "B T dim"],
        state: MemoryState[Array] | None = None,
        mask: Shaped[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T dim"], MemoryState[Array]]:
        settings = self.settings
        check_layer(settings, x, state, mask)
        state = self.init_state(len(x)) if state is None else state
        if not x.size:
            return jnp.zeros_like(x), state
        if mask is not None:
            x, mask = nan_if_bad(x, mask), as_mask("mask", mask)
            x = jnp.where(mask[..., None], x, 0)
            mask = jnp.repeat(mask, settings.heads, axis=0)
        mixed, recent = self._convolve(self._by_head(widen(self.qkv(x))), state.recent, mask)
        q, k, v = jnp.split(jax.nn.silu(mixed) if settings.silu else mixed, 3, axis=-1)
        q, k, v = unit(q), unit(k), v if settings.silu else unit(v)
        logits = self._by_head(widen(self.gates(x)) + widen(self.gate_bias[...]).reshape(1, 1, -1))
        rate, momentum, decay = jnp.unstack(jax.nn.sigmoid(logits), axis=-1)
        momentum = momentum * float(settings.momentum)
        decay = decay * float(settings.decay)
        lr = settings.max_rate * rate * (1 - momentum) / settings.chunk_size
        y, state = memory_scan(
            q,
            k,
            v,
            state,
            lr=lr,
            momentum=momentum,
            decay=decay,
            chunk_size=settings.chunk_size,
            mask=mask,
            recompute=settings.recompute,
        )
        y /= jnp.sqrt(jnp.mean(y * y, axis=-1, keepdims=True) + settings.read_epsilon)
        y = y.reshape(len(x), -1, *y.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        opening = jax.nn.sigmoid(self.output_gate(x))
        return self.output((y * widen(opening)).astype(opening.dtype)), state._replace(
            recent=recent
        )

    def _by_head(self, x: Float[Array, "B T heads*D"]) -> Float[Array, "B*heads T D"]:
        return jax.lax.collapse(
            x.reshape(*x.shape[:2], self.settings.heads, -1).swapaxes(1, 2), 0, 2
        )

    def _convolve(
        self, x: Float[Array, "rows T D"], recent: Any, mask: Bool[Array, "rows T"] | None
    ) -> tuple[Float[Array, "rows T D"], Float[Array, "rows taps-1 D"]]:
        """Over the unmasked tokens alone. Also returns the next `recent`."""
        rows, length, _ = x.shape
        if mask is not None:
            x = pick(x, unmasked_first(mask), jnp.ones_like(mask))
        line = jnp.concatenate([recent, x], axis=1)
        taps = jnp.tile(
            self._by_head(widen(self.taps[...])[None]), (rows // self.settings.heads, 1, 1)
        )
        first, *others = (
            taps[:, tap, None] * line[:, tap : tap + length] for tap in range(taps.shape[1])
        )
        mixed = sum(others, first)
        if mask is None:
            return mixed, line[:, length:]
        latest = partial(jax.lax.dynamic_slice_in_dim, slice_size=recent.shape[1])
        recent = jax.vmap(latest)(line, mask.sum(axis=1))
        return pick(mixed, jnp.cumsum(mask, axis=1) - 1, mask), recent
