"""Next-token cross-entropy with a z-loss and auxiliary losses."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from torch_impl._masks import as_mask, has_values
from torch_impl._sums import wide_dtype
from twinspec.distill import NO_LABEL
from twinspec.training import (
    TokenLossOutput,
    bad_normalizer,
    bad_token,
    check_token_loss,
    check_tokens,
)


class _Scores(NamedTuple):
    """The negative log-likelihood of each position's target, and the log-sum-exp of its logits."""

    nll: Float[Tensor, "B T"]
    log_z: Float[Tensor, "B T"]


def next_token_targets(
    tokens: Int[Tensor, "B T"], mask: Shaped[Tensor, "B T"] | None = None
) -> Int[Tensor, "B T"]:
    """Shift tokens to the positions that predict them.

    Args:
        tokens: Integer tokens `[B, T]`.
        mask: `[B, T]`, 1 at the tokens to predict. By default all are.

    Returns:
        `[B, T]`, with `tokens[:, t + 1]` at position `t`, and -100 where nothing is predicted. It
        can be passed to `bucket_loss` as `labels`.

    Examples:
        >>> import torch
        >>> from torch_impl.training import next_token_targets
        >>> next_token_targets(torch.tensor([[5, 6, 7]]), torch.tensor([[1, 0, 1]])).tolist()
        [[-100, 7, -100]]
    """
    check_tokens(tokens, mask)
    tokens = torch.as_tensor(tokens).long()
    if mask is not None:
        tokens = tokens.masked_fill(
            ~as_mask("mask", torch.as_tensor(mask, device=tokens.device)), NO_LABEL
        )
    return F.pad(tokens, (0, 1), value=NO_LABEL)[:, 1:].contiguous()


def token_loss(
    logits: Float[Tensor, "B T V"],
    tokens: Int[Tensor, "B T"],
    mask: Shaped[Tensor, "B T"] | None = None,
    z_weight: float = 0.0,
    aux_losses: Iterable[Float[Tensor, ""] | float] = (),
    aux_weight: float = 0.0,
    normalizer: Shaped[Tensor, ""] | float | None = None,
) -> TokenLossOutput[Tensor]:
    """Compute the next-token cross-entropy, with a z-loss and auxiliary losses.

    Position `t` predicts token `t + 1`, if `mask[t + 1]` is 1 and that token is not -100. Over the
    `count` positions that predict a token:

        cross_entropy = sum(logsumexp(logits) - logits[target]) / normalizer
        z_loss        = sum(logsumexp(logits)^2) / normalizer
        loss          = cross_entropy + z_weight * z_loss + aux_weight * sum(aux_losses) * share

    `share` is `count / normalizer`, or 1 if no normalizer is given. With nothing to predict, both
    sums are 0.

    Args:
        logits: `[B, T, V]`, not shifted. Positions that predict nothing may hold anything.
            A `DTensor` that is sharded over the vocabulary is never gathered.
        tokens: Integer tokens `[B, T]`.
        mask: `[B, T]`, 1 at the tokens to predict. By default all are.
        z_weight: The weight of the z-loss, which keeps the log-sum-exp near 0.
        aux_losses: Scalars, such as a router's load-balancing loss.
        aux_weight: The weight of their sum.
        normalizer: The divisor from `count_tokens`, with which micro-batches add up. By default it
            is `count`.

    Returns:
        The scalar loss, its unweighted parts, `count`, and the loss of each position `[B, T]`. They
        are in float32, or in float64 if the logits are.

    Raises:
        ValueError: For a bad shape, a token outside the vocabulary, or a normalizer that is not
            positive and finite. Under `torch.compile` the last two make the loss NaN.

    Examples:
        >>> import torch
        >>> from torch_impl.training import token_loss
        >>> out = token_loss(torch.zeros(1, 3, 4), torch.tensor([[0, 1, 2]]), z_weight=0.1)
        >>> round(out.cross_entropy.item(), 4), round(out.loss.item(), 4)  # log(4), + 0.1 * log(4)^2
        (1.3863, 1.5785)

    References:
        Chowdhery et al., [PaLM: Scaling Language Modeling with
        Pathways](https://arxiv.org/abs/2204.02311), 2022
    """
    labels = next_token_targets(tokens, mask)
    logits = torch.as_tensor(logits)
    dtype = wide_dtype(logits.dtype)
    aux = [_scalar(loss, dtype, logits.device) for loss in aux_losses]
    given = None if normalizer is None else _scalar(normalizer, dtype, logits.device)
    check_token_loss(logits, tokens, z_weight, aux, aux_weight, given)
    labels, vocabulary = labels.to(logits.device), logits.shape[-1]
    predicted = labels != NO_LABEL
    targets = labels.clamp(0, vocabulary - 1)
    count = predicted.sum().to(dtype)
    divisor = count if given is None else given
    invalid = predicted & (targets != labels)
    is_bad = invalid.any() | ((count > 0) & ~((divisor > 0) & divisor.isfinite()))
    if has_values(is_bad) and is_bad:
        if invalid.any():
            row, position = invalid.nonzero()[0].tolist()
            raise bad_token(row, position + 1, int(labels[row, position]), vocabulary)
        raise bad_normalizer(divisor.item())
    divisor = torch.where(is_bad, math.nan, torch.where(count > 0, divisor, 1))

    score = _score_sharded if isinstance(logits, DTensor) else _score
    scores = score(logits, targets, predicted, dtype)
    nll, log_z = (torch.where(predicted, x, 0) for x in scores)
    cross_entropy = nll.sum() / divisor
    z_loss = log_z.square().sum() / divisor
    aux_loss = sum(aux, count.new_zeros(()))
    loss, per_position = cross_entropy, nll.detach()
    if z_weight:  # otherwise its backward pass would cost as much again
        loss = loss + z_weight * z_loss
        per_position = per_position + z_weight * log_z.detach().square()
    if aux:
        loss = loss + aux_weight * aux_loss * (1 if given is None else count / divisor)
    return TokenLossOutput(loss, per_position, count, cross_entropy, z_loss, aux_loss)


def _scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Float[Tensor, ""]:
    gathered = value.full_tensor() if isinstance(value, DTensor) else value
    return torch.as_tensor(gathered, dtype=dtype, device=device)


def _score(
    logits: Float[Tensor, "B T V"],
    targets: Int[Tensor, "B T"],
    predicted: Bool[Tensor, "B T"],
    dtype: torch.dtype,
) -> _Scores:
    log_p = torch.where(predicted[..., None], logits, 0).log_softmax(-1, dtype=dtype)
    nll = -log_p.gather(-1, targets[..., None])[..., 0]
    return _Scores(nll, logits.gather(-1, targets[..., None])[..., 0] + nll)


def _score_sharded(
    logits: Any, targets: Int[Tensor, "B T"], predicted: Bool[Tensor, "B T"], dtype: torch.dtype
) -> _Scores:
    """`_score` for a `DTensor`. The ranks exchange two numbers for each position."""
    mesh, placements = logits.device_mesh, logits.placements
    if all(placement == Replicate() for placement in placements):
        return _score(logits.to_local(), targets, predicted, dtype)
    if placements not in ((Shard(2),), (Shard(-1),)):
        raise ValueError(
            f"logits is placed as {placements}; only the vocabulary may be sharded, on one axis"
        )
    ids = torch.arange(logits.shape[-1], device=targets.device)
    local_ids = distribute_tensor(ids, mesh, [Shard(0)], src_data_rank=None).to_local()
    local = torch.where(predicted[..., None], logits.to_local(), 0).to(dtype)
    target_logit = torch.where(local_ids == targets[..., None], local, 0).sum(-1)
    # A shard that is all -inf, as a padded vocabulary's may be, would have a gradient of NaN.
    local_log_z = local.clamp(min=torch.finfo(dtype).min).logsumexp(-1)
    pair = torch.stack([target_logit, local_log_z])[None]
    target_logits, shard_log_z = DTensor.from_local(pair, mesh, [Shard(0)]).full_tensor().unbind(1)
    log_z = shard_log_z.logsumexp(0)
    return _Scores(log_z - target_logits.sum(0), log_z)
