"""One chunk's work between the matrix products: from logits to scores and the logits' gradient."""

from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill import _divergences
from jax_impl.distill._coefficients import Coefficients
from jax_impl.distill._shards import Axes, across, own_ids
from jax_impl.distill._targets import Targets
from twinspec.distill import LossSettings


class Plan(NamedTuple):
    """What is known while tracing, and so decides which terms are worked out at all."""

    settings: LossSettings
    has_labels: bool
    vocabulary_axes: Axes = ()


def score_chunk(
    logits: Float[Array, "C V"],
    targets: Targets,
    weight: Float[Array, "C"],
    coefficients: Coefficients,
    plan: Plan,
) -> tuple[Float[Array, "C"], Float[Array, "C V"]]:
    """Score each row, and return the gradient of `sum(weight * score)` in `logits`.

    XLA drops the gradient's work when the caller ignores it.
    """
    chex.assert_equal_shape_prefix([logits, weight, *targets], 1)
    settings, temperature = plan.settings, coefficients.temperature
    if settings.softcap is not None:
        squashed = jnp.tanh(logits / settings.softcap)
        logits = settings.softcap * squashed

    z_weight = coefficients.z_weight if settings.z_weight else None
    smoothing = coefficients.label_smoothing if settings.label_smoothing else None
    terms = partial(_terms, plan.vocabulary_axes)
    if settings.temperature == 1:
        score, d_logits = terms(logits, targets, weight, settings.divergence, z_weight, smoothing)
    else:
        unlabelled = targets._replace(label_weight=jnp.zeros_like(weight))
        score, d_logits = terms(
            logits / temperature, unlabelled, temperature * weight, settings.divergence
        )
        score *= temperature**2
        if plan.has_labels or settings.z_weight:
            hard = terms(logits, targets.without_teacher(), weight, "kl", z_weight, smoothing)
            score, d_logits = score + hard[0], d_logits + hard[1]

    if settings.softcap is not None:
        d_logits *= (1 - squashed) * (1 + squashed)
    return score, d_logits


def _terms(
    axes: Axes,
    logits: Float[Array, "C V"],
    targets: Targets,
    weight: Float[Array, "C"],
    divergence: str,
    z_weight: Float[Array, ""] | None = None,
    smoothing: Float[Array, ""] | None = None,
) -> tuple[Float[Array, "C"], Float[Array, "C V"]]:
    """The score and gradient of all the terms that share one softmax."""
    row, width = jnp.arange(len(logits)), logits.shape[1]
    ids, label = targets.ids, targets.label
    vocabulary = width * jax.lax.axis_size(axes) if axes else width
    if axes:
        ids, label = own_ids(ids, axes, width), own_ids(label, axes, width)
    top_slots, label_slot = (row[:, None], ids), (row, label)
    top = logits.at[top_slots].get(mode="fill", fill_value=0)
    label_logit = logits.at[label_slot].get(mode="fill", fill_value=0)

    tail = logits.at[top_slots].set(-jnp.inf, mode="drop")
    tail_peak = jnp.maximum(tail.max(-1), jnp.finfo(tail.dtype).min)  # finite if the tail is empty
    tail_peak = across(jax.lax.pmax, tail_peak, axes)
    tail_exp = jnp.exp(tail - tail_peak[:, None])
    top, label_logit, tail_sum = across(jax.lax.psum, (top, label_logit, tail_exp.sum(-1)), axes)
    top = jnp.where(targets.ids < vocabulary, top, -jnp.inf)

    # Everything is taken relative to the row's peak, so a large common offset costs no digits.
    peak = jnp.maximum(top.max(-1, initial=-jnp.inf), tail_peak)
    buckets = jnp.column_stack([top - peak[:, None], jnp.log(tail_sum) + (tail_peak - peak)])
    log_total = jax.nn.logsumexp(buckets, axis=-1)
    log_q = buckets - log_total[:, None]
    log_sum_exp = peak + log_total
    cross_entropy = (peak - label_logit) + log_total
    if smoothing is not None:
        uniform = across(jax.lax.pmean, (peak[:, None] - logits).mean(-1), axes) + log_total
        cross_entropy = (1 - smoothing) * cross_entropy + _times(smoothing, uniform)

    score, d_divergence = _divergences.BY_NAME[divergence](targets.log_p, log_q)
    score += _times(targets.label_weight, cross_entropy)
    # The label's and the z term both pull on log_sum_exp, whose derivative in each bucket is q.
    pull = targets.label_weight
    if z_weight is not None:
        score += _times(z_weight, log_sum_exp**2)
        pull += 2 * z_weight * log_sum_exp

    d_buckets = weight[:, None] * (d_divergence + pull[:, None] * jnp.exp(log_q))
    d_logits = tail_exp * (d_buckets[:, -1] / jnp.maximum(tail_sum, 1))[:, None]
    d_logits = d_logits.at[top_slots].set(d_buckets[:, :-1], mode="drop")
    on_label = weight * targets.label_weight
    if smoothing is not None:
        d_logits -= (smoothing * on_label / vocabulary)[:, None]
        on_label *= 1 - smoothing
    return score, d_logits.at[label_slot].subtract(on_label, mode="drop")


def _times(weight: Float[Array, "*#C"], term: Float[Array, "C"]) -> Float[Array, "C"]:
    """A term that is switched off adds 0, even if it is infinite."""
    return weight * jnp.where(weight == 0, 0, term)
