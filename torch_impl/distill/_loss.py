"""The bucket loss's public call: checks the inputs, flattens them, and reduces the scores."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from torch_impl._masks import has_values
from torch_impl.devices import multiplies_16_bits
from torch_impl.distill._derivative import Plan, weighted_scores, weighted_sum
from torch_impl.distill._inputs import as_tensor_or_dtensor, is_dtensor
from torch_impl.distill._shards import Division
from torch_impl.distill._targets import build_targets
from twinspec.distill import (
    FALLBACK_WEIGHT,
    NO_LABEL,
    Backend,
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
    hidden: Float[Tensor, "*batch D"],
    head: Float[Tensor, "V D"],
    teacher: TeacherTopK[Any] | None,
    *,
    markov: MarkovBias[Any] | None = None,
    labels: Int[Tensor, "*batch"] | None = None,
    mask: Shaped[Tensor, "*batch"] | None = None,
    weights: Float[Tensor, "*#batch"] | Sequence[float] | None = None,
    divergence: Divergence = "kl",
    fallback_weight: float = FALLBACK_WEIGHT,
    ce_weight: float = 0.0,
    z_weight: float = 0.0,
    bias: Float[Tensor, "V"] | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: Shaped[Tensor, ""] | float | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    temperature: float = 1.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> BucketLossOutput[Tensor]:
    """Distil from a teacher's top K tokens without holding the positions x vocabulary logits.

    The vocabulary falls into K + 1 buckets: each of the teacher's tokens, and the tail.

        z     = logit_scale * (hidden @ head.T + bias + embed[previous] @ proj.T)
        z     = softcap * tanh(z / softcap)                       if softcap is set
        q     = softmax(z / T), summed within each bucket
        score = T^2 * divergence(p, q) + ce_weight * CE(label)    with a teacher
                fallback_weight * CE(label)                       without one
        loss  = sum(weights * (score + z_weight * logsumexp(z)^2)) / sum(weights)

    Example:
        >>> hidden, head = torch.zeros(1, 8, requires_grad=True), torch.ones(4, 8)
        >>> teacher = TeacherTopK(ids=[[2]], logp=[[math.log(0.75)]], tail_mass=[0.25])
        >>> bucket_loss(hidden, head, teacher, divergence="tvd").loss.item()
        0.5

    Args:
        hidden: The student's last hidden states. As a `DTensor` it may be sharded by batch, and the
            results are then `DTensor`s.
        head: The output matrix. It gets a gradient only if it requires one. As a `DTensor` it may be
            sharded by token.
        teacher: A constant. None gives plain cross-entropy on `labels`, at weight 1.
        markov: A low-rank term from the previous token.
        labels: The true tokens, -100 where there is none.
        mask: 1 where a position counts. Elsewhere every input may hold anything.
        weights: Each position's weight, such as `DRAFT_POSITION_WEIGHTS` along the last axis.
        divergence: "kl", "tvd", "ace", "reverse_kl" or "jsd". "ace" has no label fallback.
        fallback_weight: Weight of the label's cross-entropy where there is no teacher.
        ce_weight: Weight of the label's cross-entropy where there is one.
        z_weight: Weight of the squared log-sum-exp.
        bias: Added to every row of logits.
        logit_scale: Multiplies the logits, for every term.
        softcap: Bounds the logits.
        normalizer: Replaces the divisor, so that micro-batches and ranks add up to the whole batch.
        chunk_size: The most positions whose logits exist at once. By default, from a memory budget.
        backend: What works between the matrix products: "torch" or "triton". "auto" is "torch", since
            the Triton kernels have not run on a GPU.
        temperature: `T`, which softens the divergence alone (Hinton et al., 2015). The teacher must
            be at `T` already.
        label_smoothing: The share of a label that is spread over the whole vocabulary.
        reduction: "mean", "sum", or "none" for each position's `weights * score`. With "none" the
            backward pass works out the logits again.

    Raises:
        ValueError: For a bad shape, setting or value, naming the position. Under `torch.compile`
            a bad value gives a NaN loss instead; the same call outside it names the position.
    """
    settings = LossSettings(
        divergence=divergence_for(teacher, divergence),
        fallback_weight=fallback_weight,
        ce_weight=ce_weight,
        z_weight=z_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        chunk_size=chunk_size,
        backend=backend,
        temperature=temperature,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    check_records(head, teacher, markov, labels)
    check_reduction(reduction, normalizer)
    device = hidden.device if isinstance(hidden, Tensor) else None
    place = functools.partial(as_tensor_or_dtensor, device=device)
    hidden, head, bias = place(hidden), place(head), place(bias)
    markov = None if markov is None else MarkovBias(*map(place, markov))
    student = [hidden, head, bias, *(markov[:2] if markov else ())]
    is_wide = any(array is not None and array.dtype == torch.float64 for array in student)
    dtype = torch.float64 if is_wide else torch.float32
    arrays: dict[str, Any] = {
        "hidden": hidden,
        "head": head,
        "teacher": None if teacher is None else TeacherTopK(*map(place, teacher)),
        "markov": markov,
        "labels": place(labels),
        "mask": place(mask),
        "weights": place(1.0 if weights is None else weights, dtype),
        "bias": bias,
        "normalizer": place(normalizer, dtype),
    }
    check_shapes(**arrays)
    if any(map(is_dtensor, [*arrays.values(), *(arrays["teacher"] or ()), *(markov or ())])):
        from torch_impl.distill._dtensors import divided_loss  # DTensor is slow to import

        return torch.compiler.disable(divided_loss)(_checked_loss, arrays, settings)  # type: ignore[no-any-return]
    return _checked_loss(**arrays, settings=settings, division=Division())


def _checked_loss(
    *,
    hidden: Float[Tensor, "*batch D"],
    head: Float[Tensor, "V D"],
    teacher: TeacherTopK[Tensor] | None,
    markov: MarkovBias[Tensor] | None,
    labels: Int[Tensor, "*batch"] | None,
    mask: Shaped[Tensor, "*batch"] | None,
    weights: Float[Tensor, "*#batch"],
    bias: Float[Tensor, "V"] | None,
    normalizer: Float[Tensor, ""] | None,
    settings: LossSettings,
    division: Division,
) -> BucketLossOutput[Tensor]:
    dtype, shard = weights.dtype, division.vocabulary
    vocabulary = shard.size if shard else len(head)
    batch = tuple(hidden.shape[:-1])
    positions = math.prod(batch)

    def flat(array: Any) -> Any:
        return None if array is None else array.reshape(positions, *array.shape[len(batch) :])

    everywhere = torch.ones(positions, dtype=torch.long, device=hidden.device)
    targets, faults = build_targets(
        None if teacher is None else TeacherTopK(*map(flat, teacher)),
        everywhere * NO_LABEL if labels is None else flat(labels).long(),
        everywhere if mask is None else flat(mask),
        vocabulary=vocabulary,
        dtype=dtype,
        settings=settings,
    )
    weight = torch.where(targets.scored, flat(weights.expand(batch)), 0)
    is_divisor = normalizer is None and settings.reduction == "mean"
    faults["weights"] = Fault(~weight.isfinite() | ((weight < 0) & is_divisor), weight)
    if normalizer is not None:
        unusable = (normalizer <= 0) | ~normalizer.isfinite()
        faults["normalizer"] = Fault((weight != 0) & unusable, normalizer.expand(positions))

    factors = _product(flat(hidden), head, dtype)
    if markov is not None:
        previous = flat(markov.previous).long()
        row = previous.clamp(0, len(markov.embed) - 1)
        faults["previous"] = Fault(targets.scored & (row != previous), previous)
        # Widened before the lookup, whose backward pass adds up every use of a row.
        features = torch.nn.functional.embedding(row, division.of_weights(markov.embed.to(dtype)))
        factors += _product(features, markov.proj, dtype)
    if bias is not None:
        factors += [torch.ones_like(weight)[:, None], bias.to(dtype)[:, None]]

    broken: Bool[Tensor, "N"] = functools.reduce(
        torch.logical_or, (f.broken for f in faults.values())
    )
    if division.batch or division.copies:
        division.check(flat(hidden), targets, bool(broken.any()))
    if has_values(broken) and broken.any():
        previous_size = len(markov.embed) if markov else 0
        raise_first_fault(faults, batch=batch, vocabulary=vocabulary, previous_size=previous_size)

    factors[::2] = [division.of_features(features) for features in factors[::2]]
    factors[1::2] = [division.of_weights(matrix) for matrix in factors[1::2]]
    operands = factors, torch.where(broken, math.nan, weight), targets, Plan(settings, shard)
    weight_sum = division.total(weight.sum())
    if settings.reduction == "none":
        terms, scores = weighted_scores(*operands)
        loss = terms.reshape(batch)
    else:
        loss, scores = weighted_sum(*operands)
        loss = division.total(loss)
    if settings.reduction == "mean":
        divisor = weight_sum if normalizer is None else normalizer
        loss = loss / torch.where(divisor > 0, divisor, 1)
    per_position = torch.where(broken, math.nan, scores).reshape(batch)
    return BucketLossOutput(loss, per_position, weight_sum.detach())


def _product(
    features: Float[Tensor, "N R"], matrix: Float[Tensor, "V R"], dtype: torch.dtype
) -> list[Tensor]:
    """Cast two factors to what they are multiplied in. The product itself is always of `dtype`.

    Where 16-bit factors cannot be multiplied into float32, they are widened first.
    """
    if multiplies_16_bits(features) and dtype == torch.float32:
        autocast = torch.is_autocast_enabled(features.device.type)
        common = torch.promote_types(features.dtype, matrix.dtype)
        dtype = torch.get_autocast_dtype(features.device.type) if autocast else common
    return [features.to(dtype), matrix.to(dtype)]
