"""Next-token cross-entropy with a z-loss and auxiliary losses."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from torch_impl._masks import as_mask, has_values
from twinspec.distill import NO_LABEL
from twinspec.training import (
    TokenLossOutput,
    bad_normalizer,
    bad_token,
    check_token_loss,
    check_tokens,
)


def next_token_targets(
    tokens: Int[Tensor, "B T"], mask: Shaped[Tensor, "B T"] | None = None
) -> Int[Tensor, "B T"]:
    """The token that each position predicts, or -100. They fit `bucket_loss` as its `labels`.

    Example:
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
    """Position `t` predicts token `t + 1`, where `mask[t + 1]` holds and that token is not -100.

        cross_entropy = sum(logsumexp(logits) - logits[target]) / normalizer
        z_loss        = sum(logsumexp(logits)^2) / normalizer          (Chowdhery et al., 2022)
        loss          = cross_entropy + z_weight * z_loss + aux_weight * sum(aux_losses) * share

    Example:
        >>> token_loss(torch.zeros(1, 3, 4), torch.tensor([[0, 1, 2]])).loss.exp().item()
        4.0

    Args:
        logits: Not shifted. Rows that predict nothing may hold anything. A `DTensor` that is
            sharded over the vocabulary is never gathered.
        mask: Marks the tokens to predict.
        aux_losses: Scalars, such as a router's.
        normalizer: From `count_tokens`; `share` is then this call's count over it. By default the
            count, and `share` is 1.

    Raises:
        ValueError: For a bad shape, or a token outside the vocabulary. Under `torch.compile` that
            token makes the loss NaN.
    """
    labels = next_token_targets(tokens, mask)
    logits = torch.as_tensor(logits)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    extra = [_scalar(loss, dtype, logits.device) for loss in aux_losses]
    given = None if normalizer is None else _scalar(normalizer, dtype, logits.device)
    check_token_loss(logits, tokens, z_weight, extra, aux_weight, given)
    labels, vocabulary = labels.to(logits.device), logits.shape[-1]
    scored = labels != NO_LABEL
    target = labels.clamp(0, vocabulary - 1)
    count = scored.sum().to(dtype)
    divisor = count if given is None else given
    strays = scored & (target != labels)
    broken = strays.any() | ((count > 0) & ~((divisor > 0) & divisor.isfinite()))
    if has_values(broken) and broken:
        for row, position in strays.nonzero()[:1].tolist():
            raise bad_token(row, position + 1, int(labels[row, position]), vocabulary)
        raise bad_normalizer(divisor.item())
    divisor = torch.where(broken, math.nan, torch.where(count > 0, divisor, 1))

    score = _score_shards if isinstance(logits, DTensor) else _score
    surprise, log_total = (torch.where(scored, x, 0) for x in score(logits, target, scored, dtype))
    cross_entropy = surprise.sum() / divisor
    z_loss = log_total.square().sum() / divisor
    aux_loss = sum(extra, count.new_zeros(()))
    loss, per_position = cross_entropy, surprise.detach()
    if z_weight:  # else its backward pass would cost as much again
        loss = loss + z_weight * z_loss
        per_position = per_position + z_weight * log_total.detach().square()
    if extra:
        loss = loss + aux_weight * aux_loss * (1 if given is None else count / divisor)
    return TokenLossOutput(loss, per_position, count, cross_entropy, z_loss, aux_loss)


def _scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Float[Tensor, ""]:
    whole = value.full_tensor() if isinstance(value, DTensor) else value
    return torch.as_tensor(whole, dtype=dtype, device=device)


def _score(
    logits: Float[Tensor, "B T V"],
    target: Int[Tensor, "B T"],
    scored: Bool[Tensor, "B T"],
    dtype: torch.dtype,
) -> tuple[Float[Tensor, "B T"], Float[Tensor, "B T"]]:
    """Each row's cross-entropy and log-sum-exp."""
    log_p = torch.where(scored[..., None], logits, 0).log_softmax(-1, dtype=dtype)
    surprise = -log_p.gather(-1, target[..., None])[..., 0]
    return surprise, logits.gather(-1, target[..., None])[..., 0] + surprise


def _score_shards(
    logits: Any, target: Int[Tensor, "B T"], scored: Bool[Tensor, "B T"], dtype: torch.dtype
) -> tuple[Float[Tensor, "B T"], Float[Tensor, "B T"]]:
    """The same, for which ranks exchange two numbers a position."""
    mesh, placements = logits.device_mesh, logits.placements
    if all(placement == Replicate() for placement in placements):
        return _score(logits.to_local(), target, scored, dtype)
    if placements not in ((Shard(2),), (Shard(-1),)):
        raise ValueError(
            f"logits is placed as {placements}; only the vocabulary may be sharded, on one axis"
        )
    ids = torch.arange(logits.shape[-1], device=target.device)
    own_ids = distribute_tensor(ids, mesh, [Shard(0)], src_data_rank=None).to_local()
    own = torch.where(scored[..., None], logits.to_local(), 0).to(dtype)
    picked = torch.where(own_ids == target[..., None], own, 0).sum(-1)
    # A shard that is all -inf, as a padded vocabulary's may be, would have a gradient of NaN.
    log_share = own.clamp(min=torch.finfo(dtype).min).logsumexp(-1)
    pair = torch.stack([picked, log_share])[None]
    picks, log_shares = DTensor.from_local(pair, mesh, [Shard(0)]).full_tensor().unbind(1)
    log_total = log_shares.logsumexp(0)
    return log_total - picks.sum(0), log_total
