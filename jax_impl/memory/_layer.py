"""The memory as a sequence layer."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._convolution import convolve
from jax_impl.memory._documents import find_documents
from jax_impl.memory._network import unit, widen
from jax_impl.memory._parameters import normal
from jax_impl.memory._scan import memory_read, memory_scan
from jax_impl.memory._state import init_state
from twinspec.memory import (
    GATE_BIASES,
    MAX_GRADIENT,
    LayerSettings,
    MemoryState,
    check_layer,
    check_segments,
    check_state,
)


class _Projected(NamedTuple):
    """Each head's queries, keys and values, and the convolution's next `recent`."""

    q: Float[Array, "B*heads T D"]
    k: Float[Array, "B*heads T D"]
    v: Float[Array, "B*heads T D"]
    recent: Float[Array, "B*heads taps-1 3*D"]


class NeuralMemory(nnx.Module):
    """A causal sequence layer that writes each token into a neural memory and reads from it.

    Its cost for each token and the size of its state do not grow with the sequence. For each head, with
    `unit` scaling a vector to length 1 and `conv` a causal depthwise convolution:

        q, k, v = unit(conv(x W_qkv))
        rate, momentum, decay = sigmoid(x W_gates + bias)
        lr = rate * max_rate * (1 - momentum) / chunk_size
        reads = rms_norm(memory_scan(q, k, v, max_gradient=32))

    The heads' reads are concatenated, and the output is `(reads * sigmoid(x W_gate + bias)) W_out`. The
    memory's initial weights are learned. The layer has no residual connection or input norm of its own.

    Args:
        dim: The width of the input and the output.
        heads: The number of independent memories, each of width `dim / heads`.
        depth: The number of layers of each memory.
        chunk_size: How many tokens take their gradients at the same weights.
        hidden: The width of a memory's hidden layers. It defaults to `4 * dim / heads`.
        conv_size: How many tokens the causal convolution sees.
        max_rate: Bounds each write's learning rate, at `max_rate * (1 - momentum) / chunk_size`.
        momentum: Whether the writes have momentum. If false, that gate is 0.
        decay: Whether the memory forgets. If false, that gate is 0.
        recompute: Whether to save memory in the backward pass by recomputing, as in `memory_scan`.
        silu: Whether to apply SiLU to q, k and v and leave v unnormalized, as the Titans paper does.
        rngs: The random streams. Its `params` stream initializes the parameters.
        param_dtype: The parameters' dtype.

    Attributes:
        settings: The `LayerSettings` that it was built with.

    Examples:
        A sequence can be fed in pieces. After 6 tokens, each head is 2 tokens into its second chunk.

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_impl.memory import NeuralMemory
        >>> layer = NeuralMemory(8, heads=2, chunk_size=4, rngs=nnx.Rngs(0))
        >>> step = nnx.jit(lambda layer, x, state: layer(x, state))
        >>> x, state = jnp.ones((1, 3, 8)), layer.init_state(1)
        >>> for piece in x, x:
        ...     y, state = step(layer, piece, state)
        >>> y.shape, state.position.tolist()
        ((1, 3, 8), [2, 2])
        >>> nnx.jit(NeuralMemory.read)(layer, x, state).shape
        (1, 3, 8)

    References:
        Behrouz, Zhong and Mirrokni,
        [Titans: Learning to Memorize at Test Time](https://arxiv.org/abs/2501.00663), 2025
    """

    def __init__(
        self,
        dim: int,
        *,
        heads: int = LayerSettings.heads,
        depth: int = LayerSettings.depth,
        chunk_size: int = LayerSettings.chunk_size,
        hidden: int | None = LayerSettings.hidden,
        conv_size: int = LayerSettings.conv_size,
        max_rate: float = LayerSettings.max_rate,
        momentum: bool = LayerSettings.momentum,
        decay: bool = LayerSettings.decay,
        recompute: bool = LayerSettings.recompute,
        silu: bool = LayerSettings.silu,
        rngs: nnx.Rngs,
        param_dtype: Any = jnp.float32,
    ) -> None:
        self.settings = settings = LayerSettings(
            dim=dim,
            heads=heads,
            depth=depth,
            chunk_size=chunk_size,
            hidden=hidden,
            conv_size=conv_size,
            max_rate=max_rate,
            momentum=momentum,
            decay=decay,
            recompute=recompute,
            silu=silu,
        )
        # This is the distribution that torch's `nn.Linear` draws its weights from.
        uniform = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        linear = partial(nnx.Linear, dim, kernel_init=uniform, param_dtype=param_dtype, rngs=rngs)
        self.qkv = linear(3 * dim, use_bias=False)
        # Keys start as the queries' projection, so that a token matches its earlier occurrences.
        by_head = self.qkv.kernel[...].reshape(dim, settings.heads, 3, -1)
        self.qkv.kernel[...] = by_head.at[:, :, 1].set(by_head[:, :, 0]).reshape(dim, -1)
        mean, std = settings.first_taps
        self.taps = normal(rngs, (settings.conv_size, 3 * dim), std, param_dtype)
        self.taps[...] += mean
        self.gates = linear(3 * settings.heads, use_bias=False)
        self.gate_bias = nnx.Param(jnp.array([GATE_BIASES] * settings.heads, param_dtype))
        self.initial = nnx.List(
            [
                normal(rngs, (settings.heads, *shape), std, param_dtype)
                for shape, std in settings.layers()
            ]
        )
        self.output_gate = linear(dim)
        self.output = linear(dim, use_bias=False)

    def init_state(self, batch_size: int) -> MemoryState[Array]:
        """Creates the state that a sequence starts from, with the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `MemoryState` of `batch_size * heads` rows. Head `h` of example `b` is row `b * heads + h`.
        """
        state = init_state(self._initial_weights(batch_size))
        shape = len(state.position), self.settings.conv_size - 1, 3 * self.settings.head_dim
        return state._replace(recent=jnp.zeros(shape, state.weights[0].dtype))

    def __call__(
        self,
        x: Float[Array, "B T dim"],
        state: MemoryState[Array] | None = None,
        mask: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        *,
        position_ids: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T dim"], MemoryState[Array]]:
        """Writes each token into the memory, and reads from it.

        Args:
            x: The input, `[B, T, dim]`.
            state: An earlier call's state, which the first token continues. It defaults to `init_state`.
            mask: `[B, T]`, 1 for the tokens to use. A masked token changes nothing, and its output is 0.
            segment_ids: `[B, T]` integers, for packed sequences. Where the id changes, the memory and the
                convolution are reset, so that each document gives what it would give alone. From one
                call to the next, the ids must not fall.
            position_ids: `[B, T]` integers, in place of `segment_ids`. A document begins at each 0.

        Returns:
            The output, `[B, T, dim]`, and the `MemoryState` after the last token.

        Raises:
            ValueError: If `state` comes from a layer of another size or from another batch size.
        """
        settings = self.settings
        check_layer(settings, x, state, mask, segment_ids)
        state = self.init_state(len(x)) if state is None else state
        check_segments(x, state, segment_ids, position_ids, None)
        if not x.size:
            return jnp.zeros_like(x), state
        x, mask = _masked(x, mask)
        mask, segment_ids, position_ids = map(
            self._repeat_per_head, (mask, segment_ids, position_ids)
        )
        unmasked = jnp.ones((len(state.position), x.shape[1]), bool) if mask is None else mask
        documents = find_documents(state, unmasked, segment_ids, position_ids)
        if documents is not None and state.recent is not None:
            state = state._replace(
                recent=jnp.where(documents.is_new[:, None, None], 0, state.recent)
            )
        q, k, v, recent = self._project(
            x, state, mask, None if documents is None else documents.ids
        )
        lr, momentum, decay = self._compute_gates(x)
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
            segment_ids=segment_ids,
            initial=None if documents is None else self._initial_weights(len(x)),
            position_ids=position_ids,
            max_gradient=MAX_GRADIENT,
        )
        return self._gated_output(x, y), state._replace(recent=recent)

    def read(
        self,
        x: Float[Array, "B T dim"],
        state: MemoryState[Array],
        mask: Shaped[Array, "B T"] | None = None,
    ) -> Float[Array, "B T dim"]:
        """Computes the output for tokens that follow `state`, without writing them.

        To read a sequence in pieces, use `read_and_advance`.

        Args:
            x: The input, `[B, T, dim]`.
            state: The memory to read.
            mask: `[B, T]`, 1 for the tokens to use. A masked token's output is 0.

        Returns:
            The output, `[B, T, dim]`.
        """
        return self.read_and_advance(x, state, mask)[0]

    def read_and_advance(
        self,
        x: Float[Array, "B T dim"],
        state: MemoryState[Array],
        mask: Shaped[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T dim"], MemoryState[Array]]:
        """Reads as `read` does, and also returns the state from which the next tokens are read.

        Args:
            x: The input, `[B, T, dim]`.
            state: The memory to read.
            mask: `[B, T]`, 1 for the tokens to use. A masked token's output is 0.

        Returns:
            The output, and `state` with `x` in the convolution's history. The memory is unchanged.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_impl.memory import NeuralMemory
            >>> layer, x = NeuralMemory(8, rngs=nnx.Rngs(0)), jnp.eye(2, 8)[None]
            >>> _, reader = layer.read_and_advance(x[:, :1], state := layer.init_state(1))
            >>> bool(abs(layer.read(x[:, 1:], reader) - layer.read(x, state)[:, 1:]).max() < 1e-2)
            True
        """
        check_state(state)
        check_layer(self.settings, x, state, mask)
        if not x.size:
            return jnp.zeros_like(x), state
        x, mask = _masked(x, mask)
        mask = self._repeat_per_head(mask)
        q, _, _, recent = self._project(x, state, mask, None)
        return self._gated_output(x, memory_read(q, state)), state._replace(recent=recent)

    def _initial_weights(self, batch_size: int) -> list[Array]:
        return [jnp.tile(layer[...], (batch_size, 1, 1)) for layer in self.initial]

    def _project(
        self,
        x: Float[Array, "B T dim"],
        state: MemoryState[Array],
        mask: Bool[Array, "B*heads T"] | None,
        segment_ids: Int[Array, "B*heads T"] | None,
    ) -> _Projected:
        silu, projected = self.settings.silu, self._split_heads(widen(self.qkv(x)))
        taps = jnp.tile(self._split_heads(widen(self.taps[...])[None]), (len(x), 1, 1))
        convolved, recent = convolve(projected, taps, state.recent, mask, segment_ids)
        q, k, v = jnp.split(jax.nn.silu(convolved) if silu else convolved, 3, axis=-1)
        return _Projected(unit(q), unit(k), v if silu else unit(v), recent)

    def _compute_gates(self, x: Float[Array, "B T dim"]) -> tuple[Array, Array, Array]:
        """Each head's `lr`, `momentum` and `decay`, as `[B * heads, T]`."""
        settings = self.settings
        logits = widen(self.gates(x)) + widen(self.gate_bias[...]).reshape(1, 1, -1)
        rate, momentum, decay = jnp.unstack(jax.nn.sigmoid(self._split_heads(logits)), axis=-1)
        momentum = momentum * float(settings.momentum)
        decay = decay * float(settings.decay)
        # On a repeated token, a chunk's gradients and their momentum add up. This bounds the sum.
        lr = settings.max_rate * rate * (1 - momentum) / settings.chunk_size
        return lr, momentum, decay

    def _gated_output(
        self, x: Float[Array, "B T dim"], y: Float[Array, "B*heads T D"]
    ) -> Float[Array, "B T dim"]:
        y /= jnp.sqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.settings.read_epsilon)
        y = self._merge_heads(y)
        gate = jax.nn.sigmoid(self.output_gate(x))
        return self.output((y * widen(gate)).astype(gate.dtype))

    def _split_heads(self, x: Float[Array, "B T heads*D"]) -> Float[Array, "B*heads T D"]:
        by_head = x.reshape(*x.shape[:2], self.settings.heads, -1)
        return jax.lax.collapse(by_head.swapaxes(1, 2), 0, 2)

    def _merge_heads(self, x: Float[Array, "B*heads T D"]) -> Float[Array, "B T heads*D"]:
        by_head = x.reshape(-1, self.settings.heads, *x.shape[1:])
        return jax.lax.collapse(by_head.swapaxes(1, 2), 2)

    def _repeat_per_head(self, x: Shaped[Array, "B T"] | None) -> Shaped[Array, "B*heads T"] | None:
        return None if x is None else jnp.repeat(x, self.settings.heads, axis=0)


def _masked(
    x: Float[Array, "B T dim"], mask: Shaped[Array, "B T"] | None
) -> tuple[Float[Array, "B T dim"], Bool[Array, "B T"] | None]:
    if mask is None:
        return x, None
    x, mask = nan_if_bad(x, mask), as_mask("mask", mask)
    return jnp.where(mask[..., None], x, 0), mask
