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
from jax_impl.distill._coefficients import Scalar, build_coefficients, split_settings
from jax_impl.distill._derivative import weighted_scores, weighted_sum
from jax_impl.distill._shard_map import AxisNames, find_layout, sharded_loss
from jax_impl.distill._shards import Layout, all_sum, vocabulary_size, with_same_varying_axes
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
    every_result,
    raise_first_fault,
)

jax.tree_util.register_pytree_node(
    BucketLossOutput, lambda out: (every_result(out), None), lambda _, x: BucketLossOutput(*x)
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
    """Computes a distillation loss from a teacher's top K tokens, without storing all the logits.

    At each position the vocabulary is grouped into K + 1 buckets: one for each of the teacher's
    tokens, and a tail for all others. With `T` the temperature and `CE` the label's cross-entropy:

        z     = logit_scale * (hidden @ head.T + bias + embed[previous] @ proj.T)
        z     = softcap * tanh(z / softcap)                 if softcap is set
        p     = [exp(teacher.logp), teacher.tail_mass]
        q     = softmax(z / T), summed within each bucket
        score = T^2 * divergence(p, q) + ce_weight * CE     where there is a teacher
                fallback_weight * CE                        where there is none
        score = score + z_weight * logsumexp(z)^2
        loss  = sum(weights * score) / sum(weights)

    The sums run over the scored positions: those that are unmasked, and have a teacher or a label.
    If there are none, the loss is 0. The logits are computed for one chunk of positions at a time,
    in float32, or in float64 if any of the student's arrays is float64.

    `fallback_weight`, `ce_weight`, `z_weight`, `temperature` and `label_smoothing` may be traced, but
    not differentiated. The other settings are static. Second derivatives and forward mode are not
    supported.

    Args:
        hidden: The student's last hidden states, `[*batch, D]`.
        head: The output matrix, `[V, D]`; pass a Flax kernel as `kernel.T`. If it is not being
            differentiated, no gradient is computed for it.
        teacher: The teacher's distribution at each position, which gets no gradient. With None, the
            score is the cross-entropy of `labels` at weight 1.
        markov: A low-rank term of the logits that depends on the previous token.
        labels: The true tokens, `[*batch]`, with -100 where there is none.
        mask: 1 where a position counts and 0 elsewhere, `[*batch]`. The inputs at a masked position
            may hold anything, including NaN.
        weights: Each position's weight, broadcastable to `[*batch]`, such as
            `DRAFT_POSITION_WEIGHTS`. The default is 1.
        divergence: "kl" is `sum p log(p/q)`, "reverse_kl" is `sum q log(q/p)` with `p` at least
            1e-12, "jsd" is the Jensen-Shannon divergence, "tvd" is `sum |p - q| / 2`, and "ace" is
            `-log q` of the teacher's likeliest token. "ace" skips positions without a teacher.
        fallback_weight: The cross-entropy's coefficient at a position without a teacher.
        ce_weight: The cross-entropy's coefficient at a position with a teacher.
        z_weight: The coefficient of the z-loss, which is the squared log-sum-exp.
        bias: The output layer's bias, `[V]`.
        logit_scale: A positive factor on the logits, which applies to every term.
        softcap: A positive bound on the magnitude of the logits.
        normalizer: Replaces `sum(weights)` as the divisor, so that the losses of micro-batches add
            up to that of the whole batch. It requires `reduction="mean"`.
        chunk_size: The most positions whose logits exist at once. The default follows from a memory
            budget.
        temperature: `T`, which applies to the divergence alone. The teacher must already be at `T`.
        label_smoothing: The fraction of a label's probability that is spread over the vocabulary.
        reduction: "mean" as above, "sum" for no divisor, or "none" for each position's
            `weights * score`. With "none" the backward pass computes the logits again.
        batch_axes: The mesh axes that shard the first axis of the batch. Only automatic axes need to
            be named; explicit ones are read from the type of `hidden`.
        vocabulary_axes: The mesh axes that shard the rows of `head`, likewise.

    Returns:
        A `BucketLossOutput` of `loss`, which is a scalar unless `reduction` is "none"; the unweighted
        scores `per_position`, `[*batch]`; the scalar `weight_sum`; and `teacher_loss` and
        `label_loss`, the divergence's and the cross-entropy's parts of `loss`. Only `loss` is
        differentiable.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, a setting or a value is invalid. For a value, the message names its
            position. Under `jit` or `vmap` an invalid value gives a NaN loss instead.

    Examples:
        The student is uniform over four tokens, so `q = [1/4, 3/4]`. With `p = [3/4, 1/4]` the KL
        divergence is `log(3) / 2`. The gradient is `q - p` for each bucket, split evenly in the tail.

        >>> import math
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_impl.distill import TeacherTopK, bucket_loss
        >>> teacher = TeacherTopK(ids=[[2]], logp=[[math.log(0.75)]], tail_mass=[0.25])
        >>> def loss_fn(hidden):
        ...     return bucket_loss(hidden, jnp.eye(4), teacher).loss
        >>> loss, grad = jax.jit(jax.value_and_grad(loss_fn))(jnp.zeros((1, 4)))
        >>> round(loss.item(), 4)
        0.5493
        >>> [round(x, 4) for x in grad[0].tolist()]
        [0.1667, 0.1667, -0.5, 0.1667]

    References:
        Hinton et al., [Distilling the Knowledge in a Neural
        Network](https://arxiv.org/abs/1503.02531), 2015

        Shoeybi et al., [Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
        Parallelism](https://arxiv.org/abs/1909.08053), 2019, for the sharded vocabulary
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
    check_records(head, teacher, markov, labels, temperature, logit_scale)
    check_reduction(reduction, normalizer)
    arrays = {
        "hidden": _convert(hidden),
        "head": _convert(head),
        "teacher": None if teacher is None else TeacherTopK(*map(_convert, teacher)),
        "markov": None if markov is None else MarkovBias(*map(_convert, markov)),
        "labels": _convert(labels),
        "mask": _convert(mask),
        "weights": _convert(1.0 if weights is None else weights),
        "bias": _convert(bias),
        "normalizer": _convert(normalizer),
    }
    check_shapes(**arrays)

    output: BucketLossOutput[Array]
    layout = find_layout(arrays, batch_axes, vocabulary_axes)
    output, faults, any_invalid = _jitted_loss(arrays | {"scheduled": scheduled}, settings, layout)
    if not isinstance(any_invalid, jax.core.Tracer) and any_invalid:
        raise_first_fault(
            jax.tree.map(np.ravel, faults),
            batch=output.per_position.shape,
            vocabulary=len(head),
            previous_size=len(markov.embed) if markov else 0,
        )
    return output


def _convert(array: Any) -> Any:
    return None if array is None else jnp.asarray(array)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _jitted_loss(arrays: dict[str, Any], settings: LossSettings, layout: Layout) -> Any:
    return sharded_loss(_local_loss, arrays, settings, layout)


def _local_loss(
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
    layout: Layout,
) -> tuple[BucketLossOutput[Array], Faults, Array]:
    """Computes the loss on this device's shards, which are the whole inputs if nothing is sharded.

    It also returns the faults and whether there are any, since traced code cannot raise.
    """
    student = jax.tree.leaves([hidden, head, bias, markov and markov[:2]])
    dtype = jnp.float64 if any(array.dtype == jnp.float64 for array in student) else jnp.float32
    batch = hidden.shape[:-1]
    positions = math.prod(batch)
    by_batch, by_token = layout.batch_axes, layout.vocabulary

    def flat(array: Array) -> Array:
        return array.reshape(positions, *array.shape[len(batch) :])

    coefficients = build_coefficients(settings, scheduled, dtype)
    targets, faults = build_targets(
        jax.tree.map(flat, jax.lax.stop_gradient(teacher)),
        jnp.full(positions, NO_LABEL) if labels is None else flat(labels).astype(int),
        jnp.ones(positions, bool) if mask is None else flat(mask),
        vocabulary=vocabulary_size(len(head), by_token),
        dtype=dtype,
        settings=settings,
        coefficients=coefficients,
    )
    weight = jnp.where(targets.scored, flat(jnp.broadcast_to(weights, batch)).astype(dtype), 0)
    is_negative = (weight < 0) & (normalizer is None and settings.reduction == "mean")
    faults["weights"] = Fault(is_negative | ~jnp.isfinite(weight), weight)
    if normalizer is not None:
        normalizer = normalizer.astype(dtype)
        is_usable = (normalizer > 0) & (normalizer < jnp.inf)
        faults["normalizer"] = Fault((weight != 0) & ~is_usable, jnp.full(positions, normalizer))

    narrow = _factor_dtype(hidden, head, dtype)
    products = [Product(flat(hidden).astype(narrow), head.astype(narrow))]
    if markov is not None:
        previous = flat(markov.previous).astype(int)
        in_range = (previous >= 0) & (previous < len(markov.embed))
        faults["previous"] = Fault(targets.scored & ~in_range, previous)
        # Upcast before the lookup, whose backward pass sums over every use of a row.
        features = markov.embed.astype(dtype)[jnp.where(in_range, previous, 0)]
        proj = markov.proj.astype(_factor_dtype(markov.embed, markov.proj, dtype))
        products.append(Product(features, proj))
    if bias is not None:
        products.append(Product(jnp.ones((positions, 1), dtype), bias.astype(dtype)[:, None]))

    is_invalid = functools.reduce(jnp.logical_or, (fault.broken for fault in faults.values()))
    if scheduled:
        is_invalid |= ~coefficients.are_valid
    weight_or_nan = jnp.where(is_invalid, jnp.nan, weight)
    *arrays, coefficients = with_same_varying_axes(
        (tuple(products), weight_or_nan, targets, coefficients)
    )
    operands: Any = *arrays, Plan(settings, labels is not None, by_token), coefficients
    weight_sum = all_sum(weight.sum(), by_batch)
    is_reduced = settings.reduction != "none"
    loss, parts = weighted_sum(*operands) if is_reduced else weighted_scores(*operands)
    parts = jnp.where(is_invalid[:, None], jnp.nan, all_sum(parts, by_token))
    shares = weight[:, None] * parts
    if is_reduced:
        loss, shares = all_sum(loss, by_batch + by_token), all_sum(shares.sum(0), by_batch)
    else:
        loss, shares = all_sum(loss, by_token).reshape(batch), shares.reshape(*batch, 3)
    if settings.reduction == "mean":
        divisor = weight_sum if normalizer is None else normalizer
        divisor = jnp.where(divisor > 0, divisor, 1)
        loss, shares = loss / divisor, shares / divisor
    detached = parts.sum(-1).reshape(batch), weight_sum, shares[..., 0], shares[..., 1]
    faults = jax.tree.map(lambda array: array.reshape(batch), faults)
    detached, faults = jax.lax.stop_gradient((detached, faults))
    any_invalid = all_sum(is_invalid.sum(), by_batch) > 0
    return BucketLossOutput(loss, *detached), faults, any_invalid


def _factor_dtype(features: Float[Array, "... R"], matrix: Float[Array, "V R"], dtype: Any) -> Any:
    """Returns the dtype that two factors are multiplied in, for a result of `dtype`.

    On a CPU, 16-bit factors are upcast first, which keeps the gradient's precision.
    """
    is_kept = jax.default_backend() != "cpu" and features.dtype == matrix.dtype
    return matrix.dtype if is_kept and dtype == jnp.float32 else dtype
