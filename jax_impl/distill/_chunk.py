"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill import _divergences
from jax_impl.distill._targets import Targets
from twinspec.distill import LossSettings


def score_chunk(
    logits: Float[Array, "C V"], targets: Targets, weight: Float[Array, "C"], settings: LossSettings
) -> tuple[Float[Array, "C"], Float[Array, "C V"]]:
    """Score each row, and return the gradient of `sum(weight * score)` in `logits`.

    XLA drops the gradient's work when the caller ignores it.
    """
    chex.assert_equal_shape_prefix([logits, weight, *targets], 1)
    if settings.softcap is not None:
        squashed = jnp.tanh(logits / settings.softcap)
        logits = settings.softcap * squashed

    row = jnp.arange(len(logits))
    top_slots, label_slot = (row[:, None], targets.ids), (row, targets.label)
    top = logits.at[top_slots].get(mode="fill", fill_value=-jnp.inf)
    label_logit = logits.at[label_slot].get(mode="fill", fill_value=0)

    tail = logits.at[top_slots].set(-jnp.inf, mode="drop")
    tail_peak = jnp.maximum(tail.max(-1), jnp.finfo(tail.dtype).min)  # finite if the tail is empty
    tail_exp = jnp.exp(tail - tail_peak[:, None])
    tail_sum = tail_exp.sum(-1)

    # Everything is taken relative to the row's peak, so a large common offset costs no digits.
    peak = jnp.maximum(top.max(-1, initial=-jnp.inf), tail_peak)
    buckets = jnp.column_stack([top - peak[:, None], jnp.log(tail_sum) + (tail_peak - peak)])
    log_total = jax.nn.logsumexp(buckets, axis=-1)
    log_q = buckets - log_total[:, None]
    log_sum_exp = peak + log_total
    cross_entropy = jnp.where(targets.label_weight == 0, 0, (peak - label_logit) + log_total)

    divergence, d_divergence = _divergences.BY_NAME[settings.divergence](targets.log_p, log_q)
    score = divergence + targets.label_weight * cross_entropy
    if settings.z_weight:  # else a square that overflows would give 0 * inf
        score += settings.z_weight * log_sum_exp**2

    # The label's and the z term both pull on log_sum_exp, whose derivative in each bucket is q.
    pull = targets.label_weight + 2 * settings.z_weight * log_sum_exp
    d_buckets = weight[:, None] * (d_divergence + pull[:, None] * jnp.exp(log_q))
    d_logits = tail_exp * (d_buckets[:, -1] / jnp.maximum(tail_sum, 1))[:, None]
    d_logits = d_logits.at[top_slots].set(d_buckets[:, :-1], mode="drop")
    d_logits = d_logits.at[label_slot].subtract(weight * targets.label_weight, mode="drop")
    if settings.softcap is not None:
        d_logits *= (1 - squashed) * (1 + squashed)
    return score, d_logits
