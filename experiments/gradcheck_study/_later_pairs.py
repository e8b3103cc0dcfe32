"""Pairs written after the harness's thresholds were fixed. Never tune on these: write new ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

from experiments.gradcheck_study._problems import derivative, normal, port


def _covariance(rng: np.random.Generator) -> Any:
    basis = np.linalg.qr(rng.normal(size=(6, 6))).Q
    return basis * np.geomspace(1, 1e-5, 6) @ basis.T


def _recurrence(x: Any, w: Any, tanh: Any, leak: float = 0.5) -> Any:
    state = x[0]
    for row in x[1:]:
        state = leak * state + tanh(state @ w + row)
    return state


def _cosine(a: Any, b: Any, eps: float) -> Any:
    return (a * b).sum(1) / (jnp.linalg.norm(a, axis=1) * jnp.linalg.norm(b, axis=1) + eps)


def _centred(x: Any) -> Any:
    return x - x.mean()


PAIRS = [
    *port(
        "ill-conditioned: log-determinant",
        _covariance,
        lambda a: torch.linalg.slogdet(a).logabsdet,
        lambda a: jnp.linalg.slogdet(a).logabsdet,
        lambda a: jnp.linalg.slogdet(a + 1e-10 * jnp.eye(6)).logabsdet,
    ),
    *port(
        "recurrent cell over 30 steps",
        normal((30, 8), (8, 8), scale=0.5),
        lambda x, w: _recurrence(x, w, torch.tanh),
        lambda x, w: _recurrence(x, w, jnp.tanh),
        lambda x, w: _recurrence(x, w, jnp.tanh, leak=0.500001),
    ),
    *port(
        "tiny: cosine of vectors near 1e-3",
        normal((5, 12), (5, 12), scale=1e-3),
        functional.cosine_similarity,
        lambda a, b: _cosine(a, b, 0),
        lambda a, b: _cosine(a, b, 1e-12),
    ),
    *port(
        "huge: spectrum of a signal near 1e8",
        normal((64,), scale=1e8),
        lambda x: torch.fft.rfft(x).imag,
        lambda x: jnp.fft.rfft(x).imag,
        lambda x: -jnp.fft.rfft(x).imag,
    ),
    *port(
        "non-smooth: huber loss",
        normal((200,), (200,)),
        lambda a, b: functional.huber_loss(a, b, delta=0.7),
        lambda a, b: optax.huber_loss(a, b, delta=0.7).mean(),
        lambda a, b: optax.huber_loss(a, b, delta=0.7).mean() / 0.7,
    ),
    *port(
        "log-gamma",
        lambda rng: rng.uniform(0.1, 30, 50),
        torch.lgamma,
        jax.lax.lgamma,
        lambda x: (x - 0.5) * jnp.log(x) - x + 0.9189385332046727 + 1 / (12 * x),
    ),
    *derivative(
        "swish without its second term",
        normal((60,)),
        lambda xp, x: x / (1 + xp.exp(-x)),
        lambda xp, x, g: g * (1 + x / (1 + xp.exp(x))) / (1 + xp.exp(-x)),
        lambda xp, x, g: g / (1 + xp.exp(-x)),
    ),
    *derivative(
        "ill-conditioned: centring near 1e5",
        normal((500,), shift=1e5),
        lambda xp, x: _centred(x) ** 2,
        lambda xp, x, g: _centred(2 * g * _centred(x)),
        lambda xp, x, g: 2 * g * _centred(x),
    ),
    *derivative(
        "tiny: product of 20 small factors",
        lambda rng: rng.uniform(0.02, 0.2, 20),
        lambda xp, x: x.prod(),
        lambda xp, x, g: g * x.prod() / x,
        lambda xp, x, g: g * x.prod() / (x + 1e-6),
    ),
    *derivative(
        "huge: exponential near 60",
        normal((30,), shift=60),
        lambda xp, x: xp.exp(x),
        lambda xp, x, g: g * xp.exp(x),
        lambda xp, x, g: g * xp.exp(xp.clip(x, None, 60)),
    ),
    *derivative(
        "non-smooth: largest magnitude",
        normal((300,)),
        lambda xp, x: xp.amax(abs(x)) + xp.amax(abs(x + 1)),
        lambda xp, x, g: g * sum(xp.sign(y) * (abs(y) == xp.amax(abs(y))) for y in (x, x + 1)),
        lambda xp, x, g: g * xp.sign(x) * (abs(x) == xp.amax(abs(x))),
    ),
    *derivative(
        "differences without the last one",
        normal((1000,)),
        lambda xp, x: ((x - xp.roll(x, 1)) ** 2).mean(),
        lambda xp, x, g: g * (2 * x - xp.roll(x, 1) - xp.roll(x, -1)) / 500,
        lambda xp, x, g: (
            g * (2 * x - xp.roll(x, 1) - xp.roll(x, -1) * (xp.arange(1000) < 999)) / 500
        ),
    ),
]
