"""The bucket loss's public call: checks the inputs, flattens them, and reduces the scores."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from torch_impl._masks import has_values
from torch_impl.devices import multiplies_into_float32
from torch_impl.distill._chunk import Plan
from torch_impl.distill._derivative import weighted_scores, weighted_sum
from torch_impl.distill._inputs import as_tensor_or_dtensor, is_dtensor
from torch_impl.distill._shards import Layout, all_sum, check_ranks, with_summed_gradient
from torch_impl.distill._sweep import Product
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
    in float32, or in float64 if any of the student's tensors is float64.

    The gradients are computed during the forward pass, so evaluate under `torch.no_grad()`. Second
    derivatives, forward mode and `torch.vmap` are not supported.

    Args:
        hidden: The student's last hidden states, `[*batch, D]`. It may be a `DTensor` sharded by
            batch, and the results are then `DTensor`s.
        head: The output matrix, `[V, D]`. It may be a `DTensor` sharded by token. If it requires no
            gradient, none is computed.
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
        backend: "torch" for torch's operators, or "triton" for fused kernels. "auto" takes the kernels
            on an NVIDIA GPU that Triton runs on, if K is below 1,024 and the head is not sharded.
        temperature: `T`, which applies to the divergence alone. The teacher must already be at `T`.
        label_smoothing: The fraction of a label's probability that is spread over the vocabulary.
        reduction: "mean" as above, "sum" for no divisor, or "none" for each position's
            `weights * score`. With "none" the backward pass computes the logits again.

    Returns:
        A `BucketLossOutput` of `loss`, which is a scalar unless `reduction` is "none"; the unweighted
        scores `per_position`, `[*batch]`; the scalar `weight_sum`; and `teacher_loss` and
        `label_loss`, the divergence's and the cross-entropy's parts of `loss`. Only `loss` is
        differentiable.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If a shape, a setting or a value is invalid. For a value, the message names its
            position. Under `torch.compile` an invalid value gives a NaN loss instead.

    Examples:
        The student is uniform over four tokens, so `q = [1/4, 3/4]`. With `p = [3/4, 1/4]` the KL
        divergence is `log(3) / 2`. The gradient is `q - p` for each bucket, split evenly in the tail.

        >>> import math
        >>> import torch
        >>> from torch_impl.distill import TeacherTopK, bucket_loss
        >>> teacher = TeacherTopK(ids=[[2]], logp=[[math.log(0.75)]], tail_mass=[0.25])
        >>> hidden, head = torch.zeros(1, 4, requires_grad=True), torch.eye(4)
        >>> loss = bucket_loss(hidden, head, teacher).loss
        >>> round(loss.item(), 4)
        0.5493
        >>> loss.backward()
        >>> [round(x, 4) for x in hidden.grad[0].tolist()]
        [0.1667, 0.1667, -0.5, 0.1667]

    References:
        Hinton et al., [Distilling the Knowledge in a Neural
        Network](https://arxiv.org/abs/1503.02531), 2015

        Shoeybi et al., [Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
        Parallelism](https://arxiv.org/abs/1909.08053), 2019, for the sharded vocabulary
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
    check_records(head, teacher, markov, labels, temperature, logit_scale)
    check_reduction(reduction, normalizer)
    device = hidden.device if isinstance(hidden, Tensor) else None
    convert = functools.partial(as_tensor_or_dtensor, device=device)
    hidden, head, bias = convert(hidden), convert(head), convert(bias)
    markov = None if markov is None else MarkovBias(*map(convert, markov))
    student = [hidden, head, bias, *(markov[:2] if markov else ())]
    is_float64 = any(array is not None and array.dtype == torch.float64 for array in student)
    dtype = torch.float64 if is_float64 else torch.float32
    arrays: dict[str, Any] = {
        "hidden": hidden,
        "head": head,
        "teacher": None if teacher is None else TeacherTopK(*map(convert, teacher)),
        "markov": markov,
        "labels": convert(labels),
        "mask": convert(mask),
        "weights": convert(1.0 if weights is None else weights, dtype),
        "bias": bias,
        "normalizer": convert(normalizer, dtype),
    }
    check_shapes(**arrays)
    if any(map(is_dtensor, [*arrays.values(), *(arrays["teacher"] or ()), *(markov or ())])):
        from torch_impl.distill._dtensors import sharded_loss  # DTensor is slow to import

        return torch.compiler.disable(sharded_loss)(_local_loss, arrays, settings)  # type: ignore[no-any-return]
    return _local_loss(**arrays, settings=settings, layout=Layout())


def _local_loss(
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
    layout: Layout,
) -> BucketLossOutput[Tensor]:
    """Computes the loss on this rank's shards, which are the whole inputs if nothing is sharded."""
    dtype, shard = weights.dtype, layout.vocabulary
    vocabulary = shard.vocabulary if shard else len(head)
    batch = tuple(hidden.shape[:-1])
    positions = math.prod(batch)

    def flat(array: Any) -> Any:
        return None if array is None else array.reshape(positions, *array.shape[len(batch) :])

    ones = torch.ones(positions, dtype=torch.long, device=hidden.device)
    targets, faults = build_targets(
        None if teacher is None else TeacherTopK(*map(flat, teacher)),
        ones * NO_LABEL if labels is None else flat(labels).long(),
        ones if mask is None else flat(mask),
        vocabulary=vocabulary,
        dtype=dtype,
        settings=settings,
    )
    weight = torch.where(targets.scored, flat(weights.expand(batch)), 0)
    is_divisor = normalizer is None and settings.reduction == "mean"
    faults["weights"] = Fault(~weight.isfinite() | ((weight < 0) & is_divisor), weight)
    if normalizer is not None:
        is_unusable = (normalizer <= 0) | ~normalizer.isfinite()
        faults["normalizer"] = Fault((weight != 0) & is_unusable, normalizer.expand(positions))

    narrow = _factor_dtype(hidden, head, dtype)
    products = [Product(flat(hidden).to(narrow), head.to(narrow))]
    if markov is not None:
        previous = flat(markov.previous).long()
        row = previous.clamp(0, len(markov.embed) - 1)
        faults["previous"] = Fault(targets.scored & (row != previous), previous)
        # Upcast before the lookup, whose backward pass sums over every use of a row.
        embed = with_summed_gradient(markov.embed.to(dtype), layout.batch)
        features = torch.nn.functional.embedding(row, embed)
        proj = markov.proj.to(_factor_dtype(markov.embed, markov.proj, dtype))
        products.append(Product(features, proj))
    if bias is not None:
        products.append(Product(torch.ones_like(weight)[:, None], bias.to(dtype)[:, None]))

    is_invalid = functools.reduce(torch.logical_or, (fault.broken for fault in faults.values()))
    if layout.batch or layout.replicas:
        check_ranks(flat(hidden), targets, bool(is_invalid.any()), layout)
    if has_values(is_invalid) and is_invalid.any():
        previous_size = len(markov.embed) if markov else 0
        raise_first_fault(faults, batch=batch, vocabulary=vocabulary, previous_size=previous_size)

    operands = (
        _with_summed_gradients(products, layout),
        torch.where(is_invalid, math.nan, weight),
        targets,
        Plan(settings, labels is not None, shard),
    )
    weight_sum = all_sum(weight.sum(), layout.batch)
    is_reduced = settings.reduction != "none"
    loss, parts = weighted_sum(*operands) if is_reduced else weighted_scores(*operands)
    parts = torch.where(is_invalid[:, None], math.nan, parts)
    shares = weight.detach()[:, None] * parts
    if is_reduced:
        loss, shares = all_sum(loss, layout.batch), all_sum(shares.sum(0), layout.batch)
    else:
        loss, shares = loss.reshape(batch), shares.reshape(*batch, 3)
    if settings.reduction == "mean":
        divisor = weight_sum if normalizer is None else normalizer
        divisor = torch.where(divisor > 0, divisor, 1)
        loss, shares = loss / divisor, shares / divisor.detach()
    per_position = parts.sum(-1).reshape(batch)
    return BucketLossOutput(loss, per_position, weight_sum.detach(), *shares.unbind(-1)[:2])


def _factor_dtype(
    features: Float[Tensor, "... R"], matrix: Float[Tensor, "V R"], dtype: torch.dtype
) -> torch.dtype:
    """Returns the dtype that two factors are multiplied in, for a result of `dtype`.

    16-bit factors are upcast first, unless the device can multiply them into float32.
    """
    device, narrow = features.device, torch.promote_types(features.dtype, matrix.dtype)
    if not features.is_meta and torch.is_autocast_enabled(device.type):
        narrow = torch.get_autocast_dtype(device.type)
    return narrow if dtype == torch.float32 and multiplies_into_float32(device, narrow) else dtype


def _with_summed_gradients(
    products: list[Product[Tensor]], layout: Layout
) -> tuple[Product[Tensor], ...]:
    """Sums the features' gradients over the vocabulary's shards, and the matrices' over the batch's."""
    by_token = layout.vocabulary.groups if layout.vocabulary else ()
    features = [with_summed_gradient(product.features, by_token) for product in products]
    matrices = [with_summed_gradient(product.matrix, layout.batch) for product in products]
    return tuple(Product(*pair) for pair in zip(features, matrices, strict=True))
