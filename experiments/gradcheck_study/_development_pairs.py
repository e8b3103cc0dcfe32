"""The pairs on which the harness's thresholds were tuned."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

from experiments.gradcheck_study._problems import derivative, normal, port

_ROWS = (4, 16)


def _norm(x: Any, eps: float = 1e-5, ddof: int = 0) -> Any:
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=ddof) + eps)


def _torch_norm(x: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:])


def _attention(q: Any, k: Any, v: Any, width: float) -> Any:
    return jax.nn.softmax(q @ k.T / width**0.5) @ v


def _nearly_singular(rng: np.random.Generator) -> Any:
    left, right = (np.linalg.qr(rng.normal(size=(8, 8))).Q for _ in range(2))
    return left * np.geomspace(1, 1e-6, 8) @ right, rng.normal(size=8)


def _deep(x: Any, w: Any, activation: Any) -> Any:
    for layer in w:
        x = activation(x @ layer)
    return x


def _softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.amax(x))
    return weights / weights.sum()


def _length(xp: Any, x: Any) -> Any:
    return xp.sqrt((x * x).sum())


def _except_one(xp: Any, x: Any, factor: float) -> Any:
    return 1 + (factor - 1) * xp.where(xp.arange(len(x)) == len(x) // 3, xp.ones_like(x), 0)


PAIRS = [
    *port("gelu", normal(_ROWS), functional.gelu, lambda x: jax.nn.gelu(x, False), jax.nn.gelu),
    *port("layer norm epsilon", normal(_ROWS), _torch_norm, _norm, lambda x: _norm(x, 1e-6)),
    *port(
        "ill-conditioned: layer norm near 1e4",
        normal(_ROWS, shift=1e4),
        _torch_norm,
        _norm,
        lambda x: _norm(x, ddof=1),
    ),
    *port("variance of many", normal((100_000,)), torch.var, lambda x: x.var(ddof=1), jnp.var),
    *port(
        "attention scale",
        normal(_ROWS, _ROWS, _ROWS),
        functional.scaled_dot_product_attention,
        partial(_attention, width=16),
        partial(_attention, width=4),
    ),
    *port(
        "ill-conditioned: linear solve",
        _nearly_singular,
        torch.linalg.solve,
        jnp.linalg.solve,
        lambda a, b: jnp.linalg.solve(a + 1e-9 * jnp.eye(8), b),
    ),
    *port(
        "tiny: outputs near 1e-20",
        normal(_ROWS),
        lambda x: 1e-20 * x.sin(),
        lambda x: 1e-20 * jnp.sin(x),
        lambda x: 1e-20 * jnp.tanh(x),
    ),
    *port(
        "tiny: normalising 1e-9",
        normal(_ROWS, scale=1e-9),
        functional.normalize,
        lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12),
        lambda x: x / (jnp.linalg.norm(x, axis=1, keepdims=True) + 1e-12),
    ),
    *port(
        "huge: products near 1e12",
        normal(_ROWS, (16, 16), scale=1e6),
        torch.matmul,
        jnp.matmul,
        lambda a, b: a @ b.T,
    ),
    *port(
        "huge: log-sum-exp of 1e4",
        normal(_ROWS, scale=1e4),
        lambda x: x.logsumexp(-1),
        lambda x: jax.nn.logsumexp(x, -1),
        lambda x: jax.nn.logsumexp(x, -1) - np.log(16),
    ),
    *port(
        "non-smooth: deep relu network",
        normal((16, 32), (8, 32, 32), scale=0.25),
        lambda x, w: _deep(x, w, torch.relu),
        lambda x, w: _deep(x, w, jax.nn.relu),
        lambda x, w: _deep(x, w, lambda h: jax.nn.leaky_relu(h, 1e-7)),
    ),
    *port(
        "non-smooth: abs at 0",
        lambda rng: rng.integers(-2, 3, _ROWS) / 2,
        torch.abs,
        lambda x: x * jnp.sign(x),
        jnp.abs,
    ),
    *port(
        "non-smooth: sort",
        normal(_ROWS),
        lambda x: x.sort().values[:, :3],
        lambda x: jnp.sort(x)[:, :3],
        lambda x: jnp.sort(x)[:, 2::-1],
    ),
    *port(
        "cross-entropy of a confident model",
        lambda rng: (30 * np.eye(4, 16) + rng.normal(size=_ROWS), np.arange(4)),
        functional.cross_entropy,
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).mean(),
        lambda x, y: optax.softmax_cross_entropy(
            x, optax.smooth_labels(jnp.eye(16)[y], 1e-8)
        ).mean(),
    ),
    *port(
        "saturated tanh",
        normal(_ROWS, shift=12),
        torch.tanh,
        jnp.tanh,
        lambda x: jnp.clip(x, -1, 1),
    ),
    *port(
        "long cumulative sum",
        normal((50_000,)),
        lambda x: x.cumsum(0),
        jnp.cumsum,
        lambda x: jnp.cumsum(x) - x,
    ),
    *port(
        "softplus far out",
        normal(_ROWS, scale=10),
        lambda x: functional.softplus(x, threshold=100),
        jax.nn.softplus,
        lambda x: jnp.where(x > 8, x, jax.nn.softplus(x)),
    ),
    *port(
        "narrowing rms norm",
        normal(_ROWS),
        lambda x: functional.rms_norm(x.float(), (16,), eps=1e-6).to(x.dtype),
        lambda x: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
        lambda x: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-4),
    ),
    *derivative(
        "tanh",
        normal((40,)),
        lambda xp, x: xp.tanh(x),
        lambda xp, x, g: g / xp.cosh(x) ** 2,
        lambda xp, x, g: g * (1 - xp.tanh(x)),
    ),
    *derivative(
        "softmax without its coupling",
        normal((40,)),
        _softmax,
        lambda xp, x, g: _softmax(xp, x) * (g - (g * _softmax(xp, x)).sum()),
        lambda xp, x, g: _softmax(xp, x) * (1 - _softmax(xp, x)) * g,
    ),
    *derivative(
        "a constant cut short",
        normal((40,)),
        lambda xp, x: 2**x,
        lambda xp, x, g: g * 2**x * 0.6931471805599453,
        lambda xp, x, g: g * 2**x * 0.69315,
    ),
    *derivative(
        "cotangent ignored",
        normal((40,)),
        lambda xp, x: (x**2).sum(),
        lambda xp, x, g: 2 * x * g,
        lambda xp, x, g: 2 * x,
    ),
    *derivative(
        "roll the wrong way",
        normal((40,)),
        lambda xp, x: xp.roll(x, 1),
        lambda xp, x, g: xp.roll(g, -1),
        lambda xp, x, g: xp.roll(g, 1),
    ),
    *derivative(
        "one element of 2000",
        normal((2000,)),
        lambda xp, x: xp.exp(x).sum(),
        lambda xp, x, g: g * xp.exp(x),
        lambda xp, x, g: g * xp.exp(x) * _except_one(xp, x, 1.01),
    ),
    *derivative(
        "mean of 2000 over n - 1",
        normal((2000,)),
        lambda xp, x: (x**2).mean(),
        lambda xp, x, g: 2 * g * x / 2000,
        lambda xp, x, g: 2 * g * x / 1999,
    ),
    *derivative(
        "tiny: outputs near 1e-12",
        normal((40,)),
        lambda xp, x: 1e-12 * xp.sin(x),
        lambda xp, x, g: 1e-12 * g * xp.cos(x),
        lambda xp, x, g: -1e-12 * g * xp.cos(x),
    ),
    *derivative(
        "tiny: log near 1e-8",
        lambda rng: 1e-8 * rng.uniform(1, 2, 40),
        lambda xp, x: xp.log(x),
        lambda xp, x, g: g / x,
        lambda xp, x, g: g / (x + 1e-12),
    ),
    *derivative(
        "tiny: unit vector from 1e-7",
        normal((40,), scale=1e-7),
        lambda xp, x: x / _length(xp, x),
        lambda xp, x, g: (g - x * (g * x).sum() / (x * x).sum()) / _length(xp, x),
        lambda xp, x, g: g / _length(xp, x),
    ),
    *derivative(
        "huge: root near 1e14",
        lambda rng: 1e14 * rng.uniform(1, 2, 40),
        lambda xp, x: xp.sqrt(x),
        lambda xp, x, g: g / (2 * xp.sqrt(x)),
        lambda xp, x, g: g / xp.sqrt(x),
    ),
    *derivative(
        "huge: offset of 1e9",
        normal((40,)),
        lambda xp, x: 1e9 + x**2,
        lambda xp, x, g: 2 * x * g,
        lambda xp, x, g: 2.02 * x * g,
    ),
    *derivative(
        "ill-conditioned: fast wave",
        normal((40,)),
        lambda xp, x: xp.sin(1e6 * x),
        lambda xp, x, g: 1e6 * g * xp.cos(1e6 * x),
        lambda xp, x, g: 1.001e6 * g * xp.cos(1e6 * x),
    ),
    *derivative(
        "ill-conditioned: near a pole",
        lambda rng: 1 + 1e-5 * rng.uniform(1, 2, 40),
        lambda xp, x: 1 / (x - 1),
        lambda xp, x, g: -g / (x - 1) ** 2,
        lambda xp, x, g: -g / ((x - 1) ** 2 + 1e-13),
    ),
    *derivative(
        "non-smooth: relu of 2000",
        normal((2000,)),
        lambda xp, x: xp.where(x > 0, x, 0),
        lambda xp, x, g: g * (x > 0),
        lambda xp, x, g: g * (x > 0.01),
    ),
    *derivative(
        "non-smooth: relu at 0",
        lambda rng: rng.integers(-2, 3, 40) / 2,
        lambda xp, x: xp.where(x > 0, x, 0),
        lambda xp, x, g: g * (x > 0),
        lambda xp, x, g: g * (x != 0),
    ),
    *derivative(
        "non-smooth: clip",
        normal((40,), scale=2),
        lambda xp, x: xp.clip(x, -1, 1),
        lambda xp, x, g: g * (abs(x) < 1),
        lambda xp, x, g: g * (x < 1),
    ),
    *derivative(
        "sigmoid in its tail",
        normal((40,), shift=-20),
        lambda xp, x: 1 / (1 + xp.exp(-x)),
        lambda xp, x, g: g * xp.exp(x) / (1 + xp.exp(x)) ** 2,
        lambda xp, x, g: 0 * g,
    ),
]
