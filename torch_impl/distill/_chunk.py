"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._buckets import Terms, score_buckets
from torch_impl.distill._shards import VocabularyShard, local_targets
from torch_impl.distill._statistics import RowStatistics, row_statistics_
from torch_impl.distill._targets import Targets
from twinspec.distill import LossSettings

SoftmaxScorer = Callable[..., tuple[Tensor, Tensor]]  # `score_softmax_`, here or in Triton


class Plan(NamedTuple):
    """The values, other than tensors, that decide which terms are computed.

    Attributes:
        settings: The loss's scalar arguments.
        has_labels: False if no position has a cross-entropy term.
        shard: This rank's part of the vocabulary, or None if that is not sharded.
    """

    settings: LossSettings
    has_labels: bool
    shard: VocabularyShard | None


def score_chunk_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    plan: Plan,
    scorer: SoftmaxScorer,
    grad_dtype: torch.dtype,
) -> tuple[Float[Tensor, "C 3"], Float[Tensor, "C V"]]:
    """Returns the three parts of each row's score, and the gradient of `sum(weight * score)` in `logits`.

    The gradient overwrites `logits`, and the Triton scorer returns it in `grad_dtype`. With
    `weight=None` it is not computed, and the second result is meaningless.
    """
    settings, shard = plan.settings, plan.shard
    temperature, softcap = settings.temperature, settings.softcap
    terms = Terms(settings.divergence, settings.z_weight, settings.label_smoothing)
    if temperature == 1:
        return scorer(logits, targets, weight, terms, shard, softcap, grad_dtype)

    # The divergence takes a softmax at T, and the other terms take a second one at 1.
    has_hard_terms = plan.has_labels or bool(settings.z_weight)
    score, d_logits = scorer(
        logits / temperature if has_hard_terms else logits.div_(temperature),
        targets.without_labels(),
        None if weight is None else temperature * weight,
        Terms(settings.divergence),
        shard,
        softcap and softcap / temperature,  # Dividing logits and cap by T gives capped logits / T.
        logits.dtype if has_hard_terms else grad_dtype,
    )
    score = temperature**2 * score
    if has_hard_terms:
        hard_terms = terms._replace(divergence="kl")
        hard_score, d_hard = scorer(
            logits, targets.without_teacher(), weight, hard_terms, shard, softcap, logits.dtype
        )
        score, d_logits = score + hard_score, d_hard if weight is None else d_hard.add_(d_logits)
    return score, d_logits


def score_softmax_(
    logits: Float[Tensor, "C V"],
    targets: Targets,
    weight: Float[Tensor, "C"] | None,
    terms: Terms,
    shard: VocabularyShard | None,
    softcap: float | None,
    grad_dtype: torch.dtype,
) -> tuple[Float[Tensor, "C 3"], Float[Tensor, "C V"]]:
    """Returns the score and the gradient of the terms that share one softmax."""
    d_softcap = None
    if softcap is not None:
        tanh = logits.div_(softcap).tanh_()
        if weight is not None:
            d_softcap = tanh.square().neg_().add_(1)
        tanh.mul_(softcap)

    local, width = local_targets(targets, shard), logits.shape[1]
    if width == 0:  # An empty shard still takes part in the collectives.
        logits = logits.new_full((len(logits), 1), -torch.inf)
    stats, tail_exp = row_statistics_(logits, targets, local, shard, terms.label_smoothing)
    score, d_buckets = score_buckets(stats, targets, terms)
    if weight is None:
        return score, logits
    d_logits = _logit_gradient_(d_buckets, tail_exp, stats, local, weight, terms, shard, targets)
    d_logits = d_logits[:, :width]
    return score, d_logits if d_softcap is None else d_logits.mul_(d_softcap)


def _logit_gradient_(
    d_buckets: Float[Tensor, "C K+1"],
    tail_exp: Float[Tensor, "C V"],
    stats: RowStatistics,
    local: Targets,
    weight: Float[Tensor, "C"],
    terms: Terms,
    shard: VocabularyShard | None,
    targets: Targets,
) -> Float[Tensor, "C V"]:
    """Distributes each bucket's gradient over its tokens, and adds the label's own term."""
    smoothing = terms.label_smoothing
    d_buckets = weight[:, None] * d_buckets
    d_logits = tail_exp.mul_(d_buckets[:, -1:] / stats.tail_sum)
    d_top = torch.where(local.filled, d_buckets[:, :-1], 0) if shard else d_buckets[:, :-1]
    d_logits.scatter_add_(-1, local.ids, d_top)
    label_weight = (weight * local.label_weight)[:, None]
    d_logits.scatter_add_(-1, local.label[:, None], (smoothing - 1) * label_weight)
    if smoothing:
        vocabulary = shard.vocabulary if shard else d_logits.shape[1]
        d_logits.sub_((weight * targets.label_weight * (smoothing / vocabulary))[:, None])
    return d_logits
