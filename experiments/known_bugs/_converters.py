"""Bugs in the function that turns a checkpoint into a port's weights. Each port itself is right."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import parity
from experiments.known_bugs._bug import Bug, Params, Trial, forward
from experiments.known_bugs._layers import BASE, WIDTH, Attention, features, rotate, tokens

QUERY_HEADS, KEY_HEADS, EPSILON = 2, 1, 1e-6

State = Mapping[str, NDArray[Any]]


class Grouped(Attention):
    def __init__(self) -> None:
        super().__init__(QUERY_HEADS, KEY_HEADS)

    def forward(self, input_ids: Tensor) -> Tensor:
        q, k, v = self.project(self.embed(input_ids))
        positions = torch.arange(input_ids.shape[1])
        return self.attend(rotate(q, positions), rotate(k, positions), v)


def _rotate_neighbours(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * BASE ** -(jnp.arange(half) / half)
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def _grouped(params: Params, input_ids: jax.Array) -> jax.Array:
    x = params["embed.weight"][input_ids]
    q, k, v = (
        (x @ params[f"{name}.weight"].T).reshape(*input_ids.shape, -1, WIDTH // QUERY_HEADS)
        for name in ("query", "key", "value")
    )
    k, v = (y.repeat(QUERY_HEADS // KEY_HEADS, 2) for y in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", _rotate_neighbours(q), _rotate_neighbours(k))
    causal = jnp.tri(input_ids.shape[1], dtype=bool)
    shares = jax.nn.softmax(jnp.where(causal, scores * q.shape[-1] ** -0.5, -jnp.inf))
    return jnp.einsum("bhij,bjhd->bihd", shares, v).reshape(x.shape) @ params["out.weight"].T


def _interleaved(weight: NDArray[Any], heads: int) -> NDArray[Any]:
    """Puts the two rows of each rotary pair next to each other."""
    return weight.reshape(heads, 2, -1, WIDTH).transpose(0, 2, 1, 3).reshape(weight.shape)


class OffsetNorm(nn.Module):
    """Stores its scale as the distance from 1."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, [WIDTH], 1 + self.weight, EPSILON)


def _norm(params: Params, x: jax.Array) -> jax.Array:
    return params["scale"] * x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def _converted(
    original: nn.Module,
    apply: Callable[..., jax.Array],
    convert: Callable[[State], State],
    example: Tensor,
) -> Trial:
    state = {name: value.numpy() for name, value in original.state_dict().items()}
    port = apply, {name: jnp.asarray(value) for name, value in convert(state).items()}
    check = partial(parity.compare_modules, original, port, example, weights=convert)
    return Trial(check, lambda: (original(example), forward(port, example)))


def _group_size_for_heads(faulty: bool) -> Trial:
    def convert(state: State) -> State:
        key_heads = QUERY_HEADS // KEY_HEADS if faulty else KEY_HEADS
        heads = {"query.weight": QUERY_HEADS, "key.weight": key_heads}
        return {**state, **{name: _interleaved(state[name], n) for name, n in heads.items()}}

    return _converted(Grouped(), _grouped, convert, tokens())


def _untransposed(faulty: bool) -> Trial:
    def convert(state: State) -> State:
        return {"projection": state["weight"] if faulty else state["weight"].T}

    original = nn.Linear(WIDTH, WIDTH, bias=False)
    return _converted(original, lambda params, x: x @ params["projection"], convert, features())


def _missing_offset(faulty: bool) -> Trial:
    def convert(state: State) -> State:
        return {"scale": state["weight"] if faulty else state["weight"] + 1}

    return _converted(OffsetNorm(), _norm, convert, features())


BUGS = (
    Bug(
        "keys are permuted with the wrong head count",
        "https://github.com/ggml-org/llama.cpp/pull/3364",
        _group_size_for_heads,
    ),
    Bug(
        "a square projection is not transposed",
        "https://github.com/mindspore-lab/mindone/pull/399",
        _untransposed,
    ),
    Bug(
        "a norm's scale lacks its offset of 1",
        "https://github.com/pytorch/executorch/pull/19901",
        _missing_offset,
    ),
)
