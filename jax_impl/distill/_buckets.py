"""Computes each row's score, and its gradient in the buckets, from a few statistics of the logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill import _divergences
from jax_impl.distill._shards import Axes, all_reduce
from jax_impl.distill._statistics import RowStatistics
from jax_impl.distill._targets import Targets


class Terms(NamedTuple):
    """The terms of the score that share one softmax. A coefficient of None switches its term off."""

    divergence: str
    z_weight: Float[Array, ""] | None = None
    label_smoothing: Float[Array, ""] | None = None


def score_buckets(
    stats: RowStatistics, targets: Targets, terms: Terms, logits: Float[Array, "C V"], shard: Axes
) -> tuple[Float[Array, "C 3"], Float[Array, "C K+1"]]:
    """Returns each row's divergence, cross-entropy and z-loss, and their sum's gradient by bucket.

    The gradient leaves out the cross-entropy's direct dependence on the label's logit. Only label
    smoothing reads `logits`.
    """
    # Everything is relative to the row's maximum, so a large common offset loses no precision.
    row_max = jnp.maximum(stats.top.max(-1, initial=-jnp.inf), stats.tail_max)
    buckets = jnp.column_stack(
        [stats.top - row_max[:, None], jnp.log(stats.tail_sum) + (stats.tail_max - row_max)]
    )
    log_total = jax.nn.logsumexp(buckets, axis=-1)
    log_q = buckets - log_total[:, None]
    log_sum_exp = row_max + log_total
    cross_entropy = (row_max - stats.label) + log_total
    if (smoothing := terms.label_smoothing) is not None:
        uniform = all_reduce((row_max[:, None] - logits).mean(-1), shard, jax.lax.pmean) + log_total
        cross_entropy = (1 - smoothing) * cross_entropy + _weighted(smoothing, uniform)

    divergence, d_divergence = _divergences.BY_NAME[terms.divergence](targets.log_p, log_q)
    label_term, z_term = _weighted(targets.label_weight, cross_entropy), jnp.zeros_like(divergence)
    # The cross-entropy and the z-loss depend on log_sum_exp, whose derivative in each bucket is q.
    d_log_sum_exp = targets.label_weight
    if terms.z_weight is not None:
        z_term = _weighted(terms.z_weight, log_sum_exp**2)
        d_log_sum_exp += 2 * terms.z_weight * log_sum_exp
    d_buckets = d_divergence + d_log_sum_exp[:, None] * jnp.exp(log_q)
    return jnp.stack([divergence, label_term, z_term], -1), d_buckets


def _weighted(weight: Float[Array, "*#C"], term: Float[Array, "C"]) -> Float[Array, "C"]:
    """Returns `weight * term`, which is 0 at a weight of 0 even if the term is infinite."""
    return weight * jnp.where(weight == 0, 0, term)
