"""The memory as a sequence layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from torch_impl._masks import as_mask
from torch_impl.memory._convolution import convolve
from torch_impl.memory._documents import find_documents
from torch_impl.memory._network import unit, widen
from torch_impl.memory._scan import memory_read, memory_scan
from torch_impl.memory._state import init_state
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

    q: Float[Tensor, "B*heads T D"]
    k: Float[Tensor, "B*heads T D"]
    v: Float[Tensor, "B*heads T D"]
    recent: Float[Tensor, "B taps-1 3*dim"]


class NeuralMemory(nn.Module):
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

    Attributes:
        settings: The `LayerSettings` that it was built with.

    Examples:
        A sequence that is fed in two pieces gives the same output as the whole.

        >>> import torch
        >>> from torch_impl.memory import NeuralMemory
        >>> layer = NeuralMemory(8, heads=2, chunk_size=4)
        >>> x = torch.sin(torch.arange(96.0)).reshape(1, 12, 8)
        >>> _, state = layer(x[:, :6], layer.init_state(1))
        >>> y, state = layer(x[:, 6:], state)
        >>> torch.allclose(y, layer(x)[0][:, 6:], atol=1e-4)
        True
        >>> layer.read(x[:, :3], state).shape
        torch.Size([1, 3, 8])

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
    ) -> None:
        super().__init__()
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
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.taps = nn.Parameter(torch.empty(settings.conv_size, 3 * dim))
        self.gates = nn.Linear(dim, 3 * settings.heads, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(settings.heads, 3))
        self.initial = nn.ParameterList(
            torch.empty(settings.heads, *shape) for shape, _ in settings.layers()
        )
        self.output_gate = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initializes the layer's own parameters, and copies the query projection into the key projection.

        The `nn.Linear` submodules are otherwise left as they are, so reset those first.

        Examples:
            >>> from torch_impl.memory import NeuralMemory
            >>> layer = NeuralMemory(8)
            >>> layer.qkv.reset_parameters()
            >>> layer.reset_parameters()
            >>> layer.qkv.weight[:8].equal(layer.qkv.weight[8:16])
            True
        """
        # Keys start as the queries' projection, so that a token matches its earlier occurrences.
        by_head = torch.unflatten(self.qkv.weight, 0, (self.settings.heads, 3, -1))
        queries, keys, _ = by_head.unbind(1)
        keys.copy_(queries)
        self.taps.normal_(*self.settings.first_taps)
        self.gate_bias.copy_(torch.tensor(GATE_BIASES))
        for layer, (_, std) in zip(self.initial, self.settings.layers(), strict=True):
            layer.normal_(0, std)

    def init_state(self, batch_size: int) -> MemoryState[Tensor]:
        """Creates the state that a sequence starts from, with the learned initial weights.

        Args:
            batch_size: The number of examples.

        Returns:
            A `MemoryState` of `batch_size * heads` rows. Head `h` of example `b` is row `b * heads + h`.
        """
        state = init_state(self._initial_weights(batch_size))
        shape = len(state.position), self.settings.conv_size - 1, 3 * self.settings.head_dim
        return _with_recent(state, state.weights[0].new_zeros(shape))

    def forward(
        self,
        x: Float[Tensor, "B T dim"],
        state: MemoryState[Tensor] | None = None,
        mask: Shaped[Tensor, "B T"] | None = None,
        segment_ids: Int[Tensor, "B T"] | None = None,
        *,
        position_ids: Int[Tensor, "B T"] | None = None,
    ) -> tuple[Float[Tensor, "B T dim"], MemoryState[Tensor]]:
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
        if not x.numel():
            return self.output(x), state  # empty, but with a backward pass
        x, mask = _masked(x, mask)
        documents = None
        if segment_ids is not None or position_ids is not None:
            by_example = state.map(lambda rows: rows[:: settings.heads])
            unmasked = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
            documents = find_documents(by_example, unmasked, segment_ids, position_ids)
        if documents is not None and state.recent is not None:
            is_new = documents.is_new.repeat_interleave(settings.heads)[:, None, None]
            state = _with_recent(state, state.recent.masked_fill(is_new, 0))
        q, k, v, recent = self._project(
            x, state, mask, None if documents is None else documents.ids
        )
        lr, momentum, decay = self._compute_gates(x)
        mask, segment_ids, position_ids = map(
            self._repeat_per_head, (mask, segment_ids, position_ids)
        )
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
        return self._gated_output(x, y), _with_recent(state, self._split_heads(recent))

    def read(
        self,
        x: Float[Tensor, "B T dim"],
        state: MemoryState[Tensor],
        mask: Shaped[Tensor, "B T"] | None = None,
    ) -> Float[Tensor, "B T dim"]:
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
        x: Float[Tensor, "B T dim"],
        state: MemoryState[Tensor],
        mask: Shaped[Tensor, "B T"] | None = None,
    ) -> tuple[Float[Tensor, "B T dim"], MemoryState[Tensor]]:
        """Reads as `read` does, and also returns the state from which the next tokens are read.

        Args:
            x: The input, `[B, T, dim]`.
            state: The memory to read.
            mask: `[B, T]`, 1 for the tokens to use. A masked token's output is 0.

        Returns:
            The output, and `state` with `x` in the convolution's history. The memory is unchanged.

        Examples:
            >>> import torch
            >>> from torch_impl.memory import NeuralMemory
            >>> layer, x = NeuralMemory(8), torch.randn(1, 2, 8)
            >>> _, reader = layer.read_and_advance(x[:, :1], state := layer.init_state(1))
            >>> bool(abs(layer.read(x[:, 1:], reader) - layer.read(x, state)[:, 1:]).max() < 1e-2)
            True
        """
        check_state(state)
        check_layer(self.settings, x, state, mask)
        if not x.numel():
            return self.output(x), state
        x, mask = _masked(x, mask)
        q, _, _, recent = self._project(x, state, mask, None)
        return self._gated_output(x, memory_read(q, state)), _with_recent(
            state, self._split_heads(recent)
        )

    def _initial_weights(self, batch_size: int) -> list[Tensor]:
        return [layer.repeat(batch_size, 1, 1) for layer in self.initial]

    def _project(
        self,
        x: Float[Tensor, "B T dim"],
        state: MemoryState[Tensor],
        mask: Bool[Tensor, "B T"] | None,
        segment_ids: Int[Tensor, "B T"] | None,
    ) -> _Projected:
        silu, recent = self.settings.silu, self._merge_heads(state.recent)
        convolved, recent = convolve(widen(self.qkv(x)), self.taps, recent, mask, segment_ids)
        q, k, v = self._split_heads(F.silu(convolved) if silu else convolved).chunk(3, -1)
        return _Projected(unit(q), unit(k), v if silu else unit(v), recent)

    def _compute_gates(self, x: Float[Tensor, "B T dim"]) -> tuple[Tensor, Tensor, Tensor]:
        """Each head's `lr`, `momentum` and `decay`, as `[B * heads, T]`."""
        settings = self.settings
        logits = self._split_heads(widen(self.gates(x)) + self.gate_bias.flatten())
        rate, momentum, decay = logits.sigmoid().unbind(-1)
        momentum = momentum * settings.momentum
        decay = decay * settings.decay
        # On a repeated token, a chunk's gradients and their momentum add up. This bounds the sum.
        lr = rate * (1 - momentum) * (settings.max_rate / settings.chunk_size)
        return lr, momentum, decay

    def _gated_output(
        self, x: Float[Tensor, "B T dim"], y: Float[Tensor, "B*heads T D"]
    ) -> Float[Tensor, "B T dim"]:
        y = self._merge_heads(F.rms_norm(y, y.shape[-1:], eps=self.settings.read_epsilon))
        gate = self.output_gate(x).sigmoid()
        return self.output((y * gate).to(gate.dtype))  # type: ignore[no-any-return]

    def _split_heads(self, x: Float[Tensor, "B T heads*D"]) -> Float[Tensor, "B*heads T D"]:
        return torch.unflatten(x, -1, (self.settings.heads, -1)).transpose(1, 2).flatten(0, 1)

    def _merge_heads(self, x: Any) -> Float[Tensor, "B T heads*D"]:
        return torch.unflatten(x, 0, (-1, self.settings.heads)).transpose(1, 2).flatten(2)

    def _repeat_per_head(
        self, x: Shaped[Tensor, "B T"] | None
    ) -> Shaped[Tensor, "B*heads T"] | None:
        return None if x is None else x.repeat_interleave(self.settings.heads, 0)


def _masked(
    x: Float[Tensor, "B T dim"], mask: Shaped[Tensor, "B T"] | None
) -> tuple[Float[Tensor, "B T dim"], Bool[Tensor, "B T"] | None]:
    if mask is None:
        return x, None
    mask = as_mask("mask", mask)
    return torch.where(mask[..., None], x, 0), mask


def _with_recent(state: MemoryState[Tensor], recent: Tensor) -> MemoryState[Tensor]:
    # torch 2.11 cannot return the result of `_replace` from compiled code.
    return MemoryState(*state[:-2], recent, state.segment_id)
