"""Each divergence over the buckets: its value, and its derivative in each bucket's logit.

`p` is the teacher and `q` the student. The last bucket is the tail; an empty one has a log of -inf.
Each formula includes the softmax's Jacobian. Torch's leave it to the caller instead, so that the two
derivations check each other.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from twinspec.distill import REVERSE_KL_FLOOR

Buckets: TypeAlias = Float[Array, "C K+1"]
ValueAndGrad: TypeAlias = tuple[Float[Array, "C"], Buckets]


def kl(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum p log(p/q)`, with gradient `q sum(p) - p`."""
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    return _expectation(p, log_p - log_q), q * p.sum(-1, keepdims=True) - p


def tvd(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum |q - p| / 2`, whose derivative in `q` is `sign(q - p) / 2`."""
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    return 0.5 * jnp.abs(q - p).sum(-1), _softmax_vjp(q, 0.5 * jnp.sign(q - p))


def ace(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`-log q` of the teacher's likeliest id. Slots are sorted by id, so a tie takes the lowest."""
    target = jax.nn.one_hot(log_p[:, :-1].argmax(-1), log_q.shape[-1], dtype=log_q.dtype)
    return _expectation(target, -log_q), jnp.exp(log_q) - target


def reverse_kl(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum q log(q/p)` with `p` floored, whose derivative in `q` is `log(q/p)` plus a constant."""
    q = jnp.exp(log_q)
    log_ratio = log_q - jnp.maximum(log_p, math.log(REVERSE_KL_FLOOR))
    return _expectation(q, log_ratio), _softmax_vjp(q, log_ratio)


def jsd(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum (p log(p/m) + q log(q/m)) / 2` for `m = (p + q) / 2`; in `q`, `log(q/m) / 2`."""
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    log_p_over_m = math.log(2) + jax.nn.log_sigmoid(log_p - log_q)
    log_q_over_m = math.log(2) + jax.nn.log_sigmoid(log_q - log_p)
    value = 0.5 * (_expectation(p, log_p_over_m) + _expectation(q, log_q_over_m))
    return value, _softmax_vjp(q, 0.5 * log_q_over_m)


def _expectation(mass: Buckets, values: Buckets) -> Float[Array, "C"]:
    """`sum(mass * values)`, to which a bucket without mass adds 0 whatever its value."""
    return (mass * jnp.where(mass == 0, 0, values)).sum(-1)


def _softmax_vjp(q: Buckets, d_q: Buckets) -> Buckets:
    return jnp.where(q == 0, 0, q * (d_q - _expectation(q, d_q)[:, None]))


BY_NAME: dict[str, Callable[[Buckets, Buckets], ValueAndGrad]] = {
    "kl": kl,
    "tvd": tvd,
    "ace": ace,
    "reverse_kl": reverse_kl,
    "jsd": jsd,
}
