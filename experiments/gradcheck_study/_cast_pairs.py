"""Pairs that cast to a lower precision internally, as real layers do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from experiments.gradcheck_study._problems import derivative, normal, port

_ROWS = (4, 16)
_ANGLES = np.arange(4)[:, None] * 1e4 ** (-np.arange(16) / 16)


def _as(x: Any, dtype: str) -> Any:
    return x.to(getattr(torch, dtype)) if isinstance(x, torch.Tensor) else x.astype(dtype)


def _like(x: Any, other: Any) -> Any:
    return x.to(other.dtype) if isinstance(x, torch.Tensor) else x.astype(other.dtype)


def _rms_norm(x: Any, eps: float, dtype: str | None = None) -> Any:
    inner = x if dtype is None else _as(x, dtype)
    return _like(inner / ((inner * inner).mean(-1)[..., None] + eps) ** 0.5, x)


def _mlp(x: Any, w: Any, activation: Any) -> Any:
    return _like(activation(_as(x, "bfloat16") @ _as(w, "bfloat16")), x)


def _attention(q: Any, k: Any, softmax: Any, width: int) -> Any:
    return _like(softmax(_as(q @ k.T / width**0.5, "float32")), q) @ k


def _smoothed(logits: Any, smoothing: float) -> Any:
    scores = jax.nn.log_softmax(logits)
    return -((1 - smoothing) * scores[:, 0] + smoothing * scores.mean(-1)).mean()


def _rotated(x: Any, base: float) -> Any:
    angles = jnp.arange(4, dtype=jnp.float32)[:, None] * base ** (
        -jnp.arange(16, dtype=jnp.float32) / 16
    )
    return x * jnp.cos(angles).astype(x.dtype)


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


PAIRS = [
    *port(
        "norm in float32 on one side: epsilon",
        normal(_ROWS),
        lambda x: _rms_norm(x, 1e-6, "float32"),
        lambda x: _rms_norm(x, 1e-6),
        lambda x: _rms_norm(x, 1.1e-6),
    ),
    *port(
        "norm in float16 on both: epsilon",
        normal(_ROWS),
        lambda x: _rms_norm(x, 1e-5, "float16"),
        lambda x: _rms_norm(x, 1e-5, "float16"),
        lambda x: _rms_norm(x, 1e-6, "float16"),
    ),
    *port(
        "layer in bfloat16 on both: GELU",
        normal(_ROWS, (16, 16), scale=0.5),
        lambda x, w: _mlp(x, w, functional.gelu),
        lambda x, w: _mlp(x, w, lambda y: jax.nn.gelu(y, approximate=False)),
        lambda x, w: _mlp(x, w, jax.nn.gelu),
    ),
    *port(
        "softmax in float32 on both: scale",
        normal(_ROWS, _ROWS),
        lambda q, k: _attention(q, k, lambda scores: scores.softmax(-1), 16),
        lambda q, k: _attention(q, k, jax.nn.softmax, 16),
        lambda q, k: _attention(q, k, jax.nn.softmax, 15),
    ),
    *port(
        "loss in float32 on one side: smoothing",
        normal(_ROWS),
        lambda x: _like(
            functional.cross_entropy(x.float(), torch.zeros(4).long(), label_smoothing=0.1), x
        ),
        lambda x: _smoothed(x, 0.1),
        lambda x: _smoothed(x, 0.1 * 16 / 15),
    ),
    *port(
        "rotary table from NumPy in float32: base",
        normal(_ROWS),
        lambda x: x * torch.tensor(np.cos(_ANGLES.astype(np.float32))),
        lambda x: _rotated(x, 1e4),
        lambda x: _rotated(x, 1e4 + 10),
    ),
    *derivative(
        "swish in float32: a scale",
        normal((60,)),
        lambda xp, x: _like(_as(x, "float32") * _sigmoid(xp, _as(x, "float32")), x),
        lambda xp, x, g: g * _sigmoid(xp, x) * (1 + x * _sigmoid(xp, -x)),
        lambda xp, x, g: g * _sigmoid(xp, x) * (1 + 1.00001 * x * _sigmoid(xp, -x)),
    ),
    *derivative(
        "cube in bfloat16: a constant",
        normal((60,)),
        lambda xp, x: _like(_as(x, "bfloat16") ** 3 / 3, x),
        lambda xp, x, g: _like(_as(g, "bfloat16") * _as(x, "bfloat16") ** 2, x),
        lambda xp, x, g: _like(_as(g, "bfloat16") * _as(x, "bfloat16") ** 2 * 3 * 0.333, x),
    ),
]
