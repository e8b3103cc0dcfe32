"""A temperature, as two calls of either backend: the divergence at `T`, and the other terms at 1."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._buckets import Terms
from torch_impl.distill._targets import Targets


def score_softened_(
    score_chunk_: Callable[..., tuple[Tensor, Tensor]],
    temperature: float,
    has_labels: bool,
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    narrow: torch.dtype,
) -> tuple[Float[Tensor, "C"], Float[Tensor, "C V"]]:
    """As `score_chunk_`, with `T^2` times the divergence of `softmax(logits / T)`."""
    is_alone = not (has_labels or terms.z_weight)
    # Dividing both the logits and their cap by T gives the capped logits over T.
    soft_score, d_soft = score_chunk_(
        logits.div_(temperature) if is_alone else logits / temperature,
        targets._replace(label_weight=torch.zeros_like(targets.label_weight)),
        None if weight is None else temperature * weight,
        Terms(terms.divergence, 0.0, 0.0, terms.softcap and terms.softcap / temperature),
        narrow if is_alone else logits.dtype,
    )
    score = temperature**2 * soft_score
    if is_alone:
        return score, d_soft
    hard_score, d_hard = score_chunk_(
        logits, targets.without_teacher(), weight, terms._replace(divergence="kl"), logits.dtype
    )
    return score + hard_score, d_hard if weight is None else d_hard.add_(d_soft)
