"""Bugs in sliding windows and rotary scaling."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import parity
from experiments.known_bugs._bug import Bug, Params, Trial, on_models, params_of
from experiments.known_bugs._layers import BASE, HEADS, Attention, rotate, tokens

WINDOW, TRAINED_LENGTH, FACTOR = 64, 64, 4.0


class Windowed(Attention):
    def __init__(self, ignores_window: bool = False) -> None:
        super().__init__()
        self.sliding_window, self.ignores_window = WINDOW, ignores_window

    def forward(self, input_ids: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1])
        distance = positions[:, None] - positions
        visible = distance >= 0
        if not self.ignores_window:
            visible = visible & (distance < self.sliding_window)
        q, k, v = self.project(self.embed(input_ids))
        return self.attend(q, k, v, visible)


def _looking_back(reach: int, params: Params, input_ids: jax.Array) -> jax.Array:
    """`reach` counts the earlier tokens only, as the argument of a flash attention kernel does."""
    x = params["embed.weight"][input_ids]
    q, k, v = (
        (x @ params[f"{name}.weight"].T).reshape(*input_ids.shape, HEADS, -1)
        for name in ("query", "key", "value")
    )
    positions = jnp.arange(input_ids.shape[1])
    distance = positions[:, None] - positions
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where((distance >= 0) & (distance <= reach), scores, -jnp.inf))
    return jnp.einsum("bhij,bjhd->bihd", shares, v).reshape(x.shape) @ params["out.weight"].T


class Stretched(Attention):
    """Dynamic NTK scaling: the rotary base grows once a row is longer than those of training."""

    def __init__(self, length_axis: int = 2) -> None:
        super().__init__()
        self.max_position_embeddings, self.length_axis = TRAINED_LENGTH, length_axis

    def forward(self, input_ids: Tensor) -> Tensor:
        q, k, v = self.project(self.embed(input_ids))
        excess = max(q.shape[self.length_axis] / self.max_position_embeddings - 1, 0)
        base = BASE * (1 + FACTOR * excess) ** (self.head_size / (self.head_size - 2))
        positions = torch.arange(input_ids.shape[1])
        return self.attend(rotate(q, positions, base), rotate(k, positions, base), v)


def _wide_window(faulty: bool) -> Trial:
    original = Windowed()
    port = partial(_looking_back, WINDOW if faulty else WINDOW - 1), params_of(original)
    return on_models(parity.compare_modules, original, port, tokens())


def _ignored_window(faulty: bool) -> Trial:
    return on_models(parity.compare_modules, Windowed(), Windowed(faulty), tokens())


def _length_from_heads(faulty: bool) -> Trial:
    return on_models(parity.compare_modules, Stretched(), Stretched(1 if faulty else 2), tokens())


BUGS = (
    Bug(
        "the eager path ignores the window",
        "https://github.com/huggingface/transformers/issues/35924",
        _ignored_window,
    ),
    Bug(
        "the window is one token too wide",
        "https://github.com/huggingface/transformers/issues/39408",
        _wide_window,
    ),
    Bug(
        "rotary scaling takes the heads for the length",
        "https://github.com/ml-explore/mlx-lm/pull/1553",
        _length_from_heads,
    ),
)
