"""The bucket loss as it is defined: dense float64 logits, one position at a time, autograd."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Buckets = Float[Tensor, "buckets"]


def dense_bucket_loss(
    hidden: Float[Tensor, "*batch D"],
    head: Float[Tensor, "V D"],
    teacher: Any,
    *,
    markov: Any = None,
    labels: Any = None,
    mask: Any = None,
    weights: Any = None,
    divergence: str = "kl",
    fallback_weight: float = 0.1,
    ce_weight: float = 0.0,
    z_weight: float = 0.0,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: Any = None,
    chunk_size: int | None = None,
    temperature: float = 1.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> tuple[Float[Tensor, "..."], ...]:
    """Returns the fields of `BucketLossOutput`. Takes valid inputs only, and checks none."""
    batch = hidden.shape[:-1]
    weights = torch.as_tensor(1.0 if weights is None else weights, dtype=torch.float64)
    weights = weights.expand(batch)
    per_position = torch.zeros(batch, dtype=torch.float64)
    terms, soft, hard = (torch.zeros(batch, dtype=torch.float64) for _ in range(3))
    weight_sum = torch.zeros((), dtype=torch.float64)

    for at in itertools.product(*map(range, batch)):
        if mask is not None and not mask[at]:
            continue
        label = -100 if labels is None else int(labels[at])
        top = _teacher_entries(teacher, at)
        if not top and (label == -100 or (teacher is not None and divergence == "ace")):
            continue

        logits = head.double() @ hidden[at].double()
        if bias is not None:
            logits = logits + bias.double()
        if markov is not None:
            logits = logits + markov.proj.double() @ markov.embed[int(markov.previous[at])].double()
        logits = logit_scale * logits
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)

        score = z_weight * logits.logsumexp(0) ** 2
        if top:
            soft_term = _divergence(
                divergence, top, float(teacher.tail_mass[at]), logits / temperature
            )
            score = score + temperature**2 * soft_term
            soft[at] = weights[at] * temperature**2 * soft_term
        label_weight = ce_weight if top else 1.0 if teacher is None else fallback_weight
        if label != -100 and label_weight != 0:
            hard_term = label_weight * torch.nn.functional.cross_entropy(
                logits, torch.tensor(label), label_smoothing=label_smoothing
            )
            score, hard[at] = score + hard_term, weights[at] * hard_term

        per_position[at] = score.detach()
        terms[at] = weights[at] * score
        weight_sum = weight_sum + weights[at]

    divisor = weight_sum if normalizer is None else normalizer
    loss, soft, hard = (
        {"none": x, "sum": x.sum(), "mean": x.sum() / (divisor or 1)}[reduction]
        for x in (terms, soft, hard)
    )
    return loss, per_position, weight_sum.detach(), soft.detach(), hard.detach()


def dense_top_k(logits: Float[Tensor, "N V"], k: int, temperature: float = 1.0) -> list[Tensor]:
    """Returns `[ids, logp, tail_mass]`."""
    log_p = (logits.detach().double() / temperature).log_softmax(-1)
    ranks = torch.tensor(
        [sorted(range(len(row)), key=lambda token: (-row[token], token)) for row in logits.tolist()]
    )
    ranked = log_p.gather(-1, ranks)
    return [ranks[:, :k], ranked[:, :k], ranked[:, k:].exp().sum(-1)]


def dense_restriction(teacher: Any, kept_ids: Any) -> list[Tensor]:
    """Returns `[ids, logp, tail_mass]`."""
    new_ids = {token: new_id for new_id, token in enumerate(kept_ids.tolist())}
    ids, logp, tail_mass = (field.detach().clone() for field in teacher[:3])
    for at in itertools.product(*map(range, tail_mass.shape)):
        entries = _teacher_entries(teacher, at)
        tail_mass[at] += sum(math.exp(x) for token, x in entries.items() if token not in new_ids)
        for slot, token in enumerate(teacher.ids[at].tolist()):
            ids[at][slot] = new_ids.get(token, -1)
            if token >= 0 and token not in new_ids:
                logp[at][slot] = -math.inf
    return [ids, logp, tail_mass]


def _teacher_entries(teacher: Any, at: tuple[int, ...]) -> dict[int, float]:
    """Returns the log-probability of each id, and nothing where there is no teacher."""
    entries: dict[int, float] = {}
    if teacher is not None and (teacher.present is None or teacher.present[at]):
        for token, logp in zip(teacher.ids[at].tolist(), teacher.logp[at].tolist(), strict=True):
            if token >= 0:
                entries.setdefault(token, logp)
    return entries


def _divergence(
    name: str, top: dict[int, float], tail_mass: float, logits: Float[Tensor, "V"]
) -> Float[Tensor, ""]:
    student = logits.softmax(0)
    if name == "ace":
        return -student[min(top, key=lambda token: (-top[token], token))].log()
    p = [math.exp(logp) for logp in top.values()]
    q = [student[token] for token in top]
    rest = [token for token in range(len(logits)) if token not in top]
    if rest:
        p.append(max(tail_mass, 0.0))
        q.append(student[rest].sum())
    return _FORMULAS[name](torch.tensor(p, dtype=torch.float64), torch.stack(q))


def _kl(a: Buckets, b: Buckets) -> Float[Tensor, ""]:
    return (a[a > 0] * (a[a > 0].log() - b[a > 0].log())).sum()


_FORMULAS: dict[str, Callable[[Buckets, Buckets], Float[Tensor, ""]]] = {
    "kl": _kl,
    "tvd": lambda p, q: (p - q).abs().sum() / 2,
    "reverse_kl": lambda p, q: _kl(q, p.clamp(min=1e-12)),
    "jsd": lambda p, q: (_kl(p, (p + q) / 2) + _kl(q, (p + q) / 2)) / 2,
}
