"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill._buckets import Terms, score_buckets
from jax_impl.distill._coefficients import Coefficients
from jax_impl.distill._shards import Axes, local_targets, vocabulary_size
from jax_impl.distill._statistics import RowStatistics, row_statistics
from jax_impl.distill._targets import Targets
from twinspec.distill import LossSettings


class Plan(NamedTuple):
    """The static values that decide which terms are computed.

    Attributes:
        settings: The loss's scalar arguments.
        has_labels: False if no position has a cross-entropy term.
        shard: The mesh axes that shard the vocabulary, if any do.
    """

    settings: LossSettings
    has_labels: bool
    shard: Axes


def score_chunk(
    logits: Float[Array, "C V"],
    targets: Targets,
    weight: Float[Array, "C"],
    plan: Plan,
    coefficients: Coefficients,
) -> tuple[Float[Array, "C 3"], Float[Array, "C V"]]:
    """Returns the three parts of each row's score, and the gradient of `sum(weight * score)` in `logits`.

    XLA drops the gradient's computation when the caller ignores it.
    """
    chex.assert_equal_shape_prefix([logits, weight, *targets], 1)
    settings, shard = plan.settings, plan.shard
    temperature, softcap = coefficients.temperature, settings.softcap
    terms = Terms(
        settings.divergence,
        coefficients.z_weight if settings.z_weight else None,
        coefficients.label_smoothing if settings.label_smoothing else None,
    )
    if softcap is not None:
        tanh = jnp.tanh(logits / softcap)
        logits = softcap * tanh

    if settings.temperature == 1:
        score, d_logits = score_softmax(logits, targets, weight, terms, shard)
    else:
        # The divergence takes a softmax at T, and the other terms take a second one at 1.
        soft_targets, soft_terms = targets.without_labels(), Terms(settings.divergence)
        score, d_logits = score_softmax(
            logits / temperature, soft_targets, temperature * weight, soft_terms, shard
        )
        score *= temperature**2
        if plan.has_labels or settings.z_weight:
            hard_terms = terms._replace(divergence="kl")
            hard_score, d_hard = score_softmax(
                logits, targets.without_teacher(), weight, hard_terms, shard
            )
            score, d_logits = score + hard_score, d_logits + d_hard

    if softcap is not None:
        d_logits *= (1 - tanh) * (1 + tanh)
    return score, d_logits


def score_softmax(
    logits: Float[Array, "C V"],
    targets: Targets,
    weight: Float[Array, "C"],
    terms: Terms,
    shard: Axes,
) -> tuple[Float[Array, "C 3"], Float[Array, "C V"]]:
    """Returns the score and the gradient of the terms that share one softmax."""
    local = local_targets(targets, shard, logits.shape[1])
    stats, tail_exp = row_statistics(logits, targets, local, shard)
    score, d_buckets = score_buckets(stats, targets, terms, logits, shard)
    return score, _logit_gradient(d_buckets, tail_exp, stats, local, weight, terms, shard)


def _logit_gradient(
    d_buckets: Float[Array, "C K+1"],
    tail_exp: Float[Array, "C V"],
    stats: RowStatistics,
    local: Targets,
    weight: Float[Array, "C"],
    terms: Terms,
    shard: Axes,
) -> Float[Array, "C V"]:
    """Distributes each bucket's gradient over its tokens, and adds the label's own term."""
    row, smoothing = jnp.arange(len(tail_exp)), terms.label_smoothing
    d_buckets = weight[:, None] * d_buckets
    d_logits = tail_exp * (d_buckets[:, -1] / jnp.maximum(stats.tail_sum, 1))[:, None]
    d_logits = d_logits.at[row[:, None], local.ids].set(d_buckets[:, :-1], mode="drop")
    label_weight = weight * local.label_weight
    if smoothing is not None:
        vocabulary = vocabulary_size(d_logits.shape[1], shard)
        d_logits -= (smoothing * label_weight / vocabulary)[:, None]
        label_weight *= 1 - smoothing
    return d_logits.at[row, local.label].subtract(label_weight, mode="drop")
