"""The bucket loss's public call: checks the inputs, flattens them, and reduces the scores."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jax_impl.distill._chunk import Plan
from jax_impl.distill._coefficients import Scalar, coefficients_of, split_settings
from jax_impl.distill._derivative import weighted_scores, weighted_sum
from jax_impl.distill._shards import AxisNames, Division, across, division_of, on_shards
from jax_impl.distill._sweep import Product
from jax_impl.distill._targets import Faults, build_targets
from twinspec.distill import (
    FALLBACK_WEIGHT,
    NO_LABEL,
    BucketLossOutput,
    Divergence,
    Fault,
    LossSettings,
    MarkovBias,
    Reduction,
    TeacherTopK,
    check_records,
    check_reduction,
    check_shapes,
    divergence_for,
    raise_first_fault,
)


def bucket_loss(
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "V D"],
    teacher: TeacherTopK[Any] | None,
    *,
    markov: MarkovBias[Any] | None = None,
    labels: Int[Array, "*batch"] | None = None,
    mask: Shaped[Array, "*batch"] | None = None,
    weights: Float[Array, "*#batch"] | Sequence[float] | None = None,
    divergence: Divergence = "kl",
    fallback_weight: Scalar = FALLBACK_WEIGHT,
    ce_weight: Scalar = 0.0,
    z_weight: Scalar = 0.0,
    bias: Float[Array, "V"] | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: Shaped[Array, ""] | float | None = None,
    chunk_size: int | None = None,
    temperature: Scalar = 1.0,
    label_smoothing: Scalar = 0.0,
    reduction: Reduction = "mean",
    batch_axes: AxisNames = None,
    vocabulary_axes: AxisNames = None,
) -> BucketLossOutput[Array]:
    """Distil from a teacher's top K tokens without holding the positions x vocabulary logits.

    The vocabulary falls into K + 1 buckets: each of the teacher's tokens, and the tail.

        z     = logit_scale * (hidden @ head.T + bias + embed[previous] @ proj.T)
        z     = softcap * tanh(z / softcap)                       if softcap is set
        q     = softmax(z / T), summed within each bucket
        score = T^2 * divergence(p, q) + ce_weight * CE(label)    with a teacher
                fallback_weight * CE(label)                       without one
        loss  = sum(weights * (score + z_weight * logsumexp(z)^2)) / sum(weights)

    The arguments are those of `torch_impl.distill.bucket_loss`. The terms' three weights,
    `temperature` and `label_smoothing` may be traced, but not differentiated; the other settings are
    static. A head that is not being differentiated costs no gradient work.

    On an explicit mesh, the work is divided as `hidden`'s batch and `head`'s tokens are. On an
    automatic one, name the mesh axes in `batch_axes` and `vocabulary_axes`.

    Example:
        >>> hidden, head = jnp.zeros((1, 8)), jnp.ones((4, 8))
        >>> teacher = TeacherTopK(ids=[[2]], logp=[[math.log(0.75)]], tail_mass=[0.25])
        >>> bucket_loss(hidden, head, teacher, divergence="tvd").loss.item()
        0.5

    Raises:
        ValueError: For a bad shape, setting or value, naming the position. Under `jit` or `vmap` a
            bad value gives a NaN loss instead; the same call outside them names the position.
    """
    settings, scheduled = split_settings(
        divergence=divergence_for(teacher, divergence),
        fallback_weight=fallback_weight,
        ce_weight=ce_weight,
        z_weight=z_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        chunk_size=chunk_size,
        temperature=temperature,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    check_records(head, teacher, markov, labels)
    check_reduction(reduction, normalizer)
    arrays = {
        "hidden": _place(hidden),
        "head": _place(head),
        "teacher": None if teacher is None else TeacherTopK(*map(_place, teacher)),
        "markov": None if markov is None else MarkovBias(*map(_place, markov)),
        "labels": _place(labels),
        "mask": _place(mask),
        "weights": _place(1.0 if weights is None else weights),
        "bias": _place(bias),
        "normalizer": _place(normalizer),
    }
    check_shapes(**arrays)

    output: BucketLossOutput[Array]
    division = division_of(arrays, batch_axes, vocabulary_axes)
    output, faults, any_broken = _divided(arrays | {"scheduled": scheduled}, settings, division)
    if not isinstance(any_broken, jax.core.Tracer) and any_broken:
        raise_first_fault(
            jax.tree.map(np.ravel, faults),
            batch=output.per_position.shape,
            vocabulary=len(head),
            previous_size=len(markov.embed) if markov else 0,
        )
    return output


def _place(array: Any) -> Any:
    return None if array is None else jnp.asarray(array)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _divided(arrays: dict[str, Any], settings: LossSettings, division: Division) -> Any:
    def of_shard(arrays: dict[str, Any]) -> Any:
        return _loss_and_faults(**arrays, settings=settings, division=division)

    return on_shards(of_shard, arrays, division, settings)


def _loss_and_faults(
    *,
    hidden: Float[Array, "*batch D"],
    head: Float[Array, "V D"],
    teacher: TeacherTopK[Array] | None,
    markov: MarkovBias[Array] | None,
    labels: Int[Array, "*batch"] | None,
    mask: Shaped[Array, "*batch"] | None,
    weights: Float[Array, "*#batch"],
    bias: Float[Array, "V"] | None,
    normalizer: Shaped[Array, ""] | None,
    scheduled: dict[str, Array],
    settings: LossSettings,
    division: Division,
) -> tuple[BucketLossOutput[Array], Faults, Array]:
    student = jax.tree.leaves([hidden, head, bias, markov and markov[:2]])
    dtype = jnp.float64 if any(array.dtype == jnp.float64 for array in student) else jnp.float32
    batch = hidden.shape[:-1]
    positions = math.prod(batch)
    by_batch, by_token = division.batch_axes, division.vocabulary

    def flat(array: Array) -> Array:
        return array.reshape(positions, *array.shape[len(batch) :])

    coefficients = coefficients_of(settings, scheduled, dtype)
    targets, faults = build_targets(
        jax.tree.map(flat, jax.lax.stop_gradient(teacher)),
        jnp.full(positions, NO_LABEL) if labels is None else flat(labels).astype(int),
        jnp.ones(positions, bool) if mask is None else flat(mask),
        vocabulary=len(head) * across(jax.lax.psum, 1, by_token),
        divergence=settings.divergence,
        coefficients=coefficients,
    )
    weight = jnp.where(targets.scored, flat(jnp.broadcast_to(weights, batch)).astype(dtype), 0)
    signed = (weight < 0) & (normalizer is None and settings.reduction == "mean")
    faults["weights"] = Fault(signed | ~jnp.isfinite(weight), weight)
    if normalizer is not None:
        normalizer = normalizer.astype(dtype)
        usable = (normalizer > 0) & (normalizer < jnp.inf)
        faults["normalizer"] = Fault((weight != 0) & ~usable, jnp.full(positions, normalizer))

    products = [_product(flat(hidden), head, dtype)]
    if markov is not None:
        previous = flat(markov.previous).astype(int)
        in_range = (previous >= 0) & (previous < len(markov.embed))
        faults["previous"] = Fault(targets.scored & ~in_range, previous)
        # Widened before the lookup, whose backward pass adds up every use of a row.
        features = markov.embed.astype(dtype)[jnp.where(in_range, previous, 0)]
        products.append(_product(features, markov.proj, dtype))
    if bias is not None:
        products.append(Product(jnp.ones((positions, 1), dtype), bias.astype(dtype)[:, None]))

    broken = functools.reduce(jnp.logical_or, (fault.broken for fault in faults.values()))
    if scheduled:
        broken |= ~coefficients.are_valid
    weight_or_nan = jnp.where(broken, jnp.nan, weight)
    arrays = _varying_alike((tuple(products), weight_or_nan, targets, coefficients))
    operands: Any = *arrays, Plan(settings, labels is not None, by_token)
    weight_sum = across(jax.lax.psum, weight.sum(), by_batch)
    if settings.reduction == "none":
        terms, scores = weighted_scores(*operands)
        loss = across(jax.lax.psum, terms, by_token).reshape(batch)
    else:
        loss, scores = weighted_sum(*operands)
        loss = across(jax.lax.psum, loss, by_batch + by_token)
    if settings.reduction == "mean":
        divisor = weight_sum if normalizer is None else normalizer
        loss /= jnp.where(divisor > 0, divisor, 1)
    per_position = jnp.where(broken, jnp.nan, across(jax.lax.psum, scores, by_token)).reshape(batch)
    faults = jax.tree.map(lambda array: array.reshape(batch), faults)
    per_position, weight_sum, faults = jax.lax.stop_gradient((per_position, weight_sum, faults))
    any_broken = across(jax.lax.psum, broken.sum(), by_batch) > 0
    return BucketLossOutput(loss, per_position, weight_sum), faults, any_broken


def _varying_alike(tree: Any) -> Any:
    """Under `shard_map`, a custom derivative needs all its operands to vary over the same mesh axes.

    Adding a 0 that does lets autodiff sum a replicated head's gradient over them.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(leaf, jnp.int8, shape=()) for leaf in jax.tree.leaves(tree))
    return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), tree)


def _product(
    features: Float[Array, "N R"], matrix: Float[Array, "V R"], dtype: Any
) -> Product[Array]:
    """Cast two factors to what they are multiplied in. The product itself is always of `dtype`.

    On a CPU, 16-bit factors are widened first, and the gradient keeps its digits.
    """
    if jax.default_backend() != "cpu" and dtype == jnp.float32 and features.dtype == matrix.dtype:
        dtype = matrix.dtype
    return Product(features.astype(dtype), matrix.astype(dtype))
