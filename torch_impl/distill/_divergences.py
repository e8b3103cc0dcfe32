"""Each divergence over the buckets: its value, and its derivative in each `log q`.

`p` is the teacher and `q` the student. The last bucket is the tail; an empty one has a log of -inf.
The caller applies the softmax's Jacobian. JAX's formulas include it instead, so that the two
derivations check each other.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from twinspec.distill import REVERSE_KL_FLOOR

Buckets: TypeAlias = Float[Tensor, "C K+1"]
ValueAndGrad: TypeAlias = tuple[Float[Tensor, "C"], Buckets]


def kl(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum p log(p/q)`, with derivative `-p`."""
    return _relative_entropy(log_p, log_q).sum(-1), -log_p.exp()


def tvd(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum |q - p| / 2`, with derivative `sign(q - p) q / 2`."""
    q = log_q.exp()
    difference = q - log_p.exp()
    return difference.abs().sum(-1) / 2, difference.sign() * q / 2


def ace(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`-log q` of the teacher's likeliest id. Slots are sorted by id, so a tie takes the lowest."""
    likeliest = log_p[:, :-1].argmax(-1, keepdim=True)
    return -log_q.gather(-1, likeliest)[:, 0], torch.zeros_like(log_q).scatter_(-1, likeliest, -1)


def reverse_kl(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum q log(q/p)` with `p` floored, with derivative `q log(q/p) + q`."""
    terms = _relative_entropy(log_q, log_p.clamp(min=math.log(REVERSE_KL_FLOOR)))
    # A multiple of q cancels in the softmax's derivative, so `+ q` would add only rounding.
    return terms.sum(-1), terms


def jsd(log_p: Buckets, log_q: Buckets) -> ValueAndGrad:
    """`sum (p log(p/m) + q log(q/m)) / 2` for `m = (p + q) / 2`, with derivative `q log(q/m) / 2`."""
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    student_terms = _relative_entropy(log_q, log_m) / 2
    return (_relative_entropy(log_p, log_m) / 2 + student_terms).sum(-1), student_terms


def _relative_entropy(log_a: Buckets, log_b: Buckets) -> Buckets:
    """`a log(a/b)`, which is 0 where `a` is 0."""
    a = log_a.exp()
    return torch.where(a == 0, 0, a * (log_a - log_b))


BY_NAME: dict[str, Callable[[Buckets, Buckets], ValueAndGrad]] = {
    "kl": kl,
    "tvd": tvd,
    "ace": ace,
    "reverse_kl": reverse_kl,
    "jsd": jsd,
}
