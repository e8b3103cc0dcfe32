"""Next-token cross-entropy with a z-loss and auxiliary losses."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jax_impl._masks import as_mask, nan_if_bad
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

    nll: Float[Array, "B T"]
    log_z: Float[Array, "B T"]


def next_token_targets(
    tokens: Int[Array, "B T"], mask: Shaped[Array, "B T"] | None = None
) -> Int[Array, "B T"]:
    """Shift tokens to the positions that predict them.

    Args:
        tokens: Integer tokens `[B, T]`.
        mask: `[B, T]`, 1 at the tokens to predict. By default all are.

    Returns:
        `[B, T]`, with `tokens[:, t + 1]` at position `t`, and -100 where nothing is predicted. It
        can be passed to `bucket_loss` as `labels`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.training import next_token_targets
        >>> next_token_targets(jnp.array([[5, 6, 7]]), jnp.array([[1, 0, 1]])).tolist()
        [[-100, 7, -100]]
    """
    check_tokens(tokens, mask)
    marked = jnp.where(
        True if mask is None else as_mask("mask", mask), jnp.asarray(tokens).astype(int), NO_LABEL
    )
    return jnp.concatenate([marked[:, 1:], jnp.full_like(marked[:, :1], NO_LABEL)], axis=1)


def token_loss(
    logits: Float[Array, "B T V"],
    tokens: Int[Array, "B T"],
    mask: Shaped[Array, "B T"] | None = None,
    z_weight: float = 0.0,
    aux_losses: Iterable[Float[ArrayLike, ""]] = (),
    aux_weight: float = 0.0,
    normalizer: Shaped[ArrayLike, ""] | None = None,
) -> TokenLossOutput[Array]:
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
            Any axis may be sharded.
        tokens: Integer tokens `[B, T]`.
        mask: `[B, T]`, 1 at the tokens to predict. By default all are.
        z_weight: The weight of the z-loss, which keeps the log-sum-exp near 0. It is static.
        aux_losses: Scalars, such as a router's load-balancing loss.
        aux_weight: The weight of their sum. It is static.
        normalizer: The divisor from `count_tokens`, with which micro-batches add up. By default it
            is `count`.

    Returns:
        The scalar loss, its unweighted parts, `count`, and the loss of each position `[B, T]`. They
        are in float32, or in float64 if the logits are.

    Raises:
        ValueError: For a bad shape, a token outside the vocabulary, or a normalizer that is not
            positive and finite. Under `jit` the last two make the loss NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.training import token_loss
        >>> out = token_loss(jnp.zeros((1, 3, 4)), jnp.array([[0, 1, 2]]), z_weight=0.1)
        >>> round(out.cross_entropy.item(), 4), round(out.loss.item(), 4)  # log(4), + 0.1 * log(4)^2
        (1.3863, 1.5785)

    References:
        Chowdhery et al., [PaLM: Scaling Language Modeling with
        Pathways](https://arxiv.org/abs/2204.02311), 2022
    """
    labels = next_token_targets(tokens, mask)
    logits = jnp.asarray(logits)
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    aux = [jnp.asarray(loss, dtype) for loss in aux_losses]
    given = None if normalizer is None else jnp.asarray(normalizer, dtype)
    check_token_loss(logits, tokens, z_weight, aux, aux_weight, given)
    predicted, vocabulary = labels != NO_LABEL, logits.shape[-1]
    count = predicted.sum(dtype=dtype)
    divisor = jnp.where(count == 0, 1, count if given is None else given)
    invalid = predicted & ((labels < 0) | (labels >= vocabulary))
    is_bad = invalid.any() | ~((divisor > 0) & (divisor < jnp.inf))
    if not isinstance(is_bad, jax.core.Tracer) and is_bad:
        if invalid.any():
            row, position = jnp.argwhere(invalid)[0].tolist()
            raise bad_token(row, position + 1, int(labels[row, position]), vocabulary)
        raise bad_normalizer(float(divisor))
    scale = jnp.where(is_bad, jnp.nan, 1 / divisor)

    scores = _score(logits, labels, predicted, dtype)
    nll, log_z = (jnp.where(predicted, x, 0) for x in scores)
    squares = log_z**2
    per_position = nll + z_weight * squares if z_weight else nll
    aux_loss = sum(aux, jnp.zeros((), dtype))
    loss = scale * per_position.sum()
    loss += aux_weight * aux_loss * (1 if given is None else count * scale)
    loss = nan_if_bad(loss, mask)
    cross_entropy, z_loss = scale * nll.sum(), scale * squares.sum()
    per_position = jax.lax.stop_gradient(per_position)
    return TokenLossOutput(loss, per_position, count, cross_entropy, z_loss, aux_loss)


def _score(
    logits: Float[Array, "B T V"],
    targets: Int[Array, "B T"],
    predicted: Bool[Array, "B T"],
    dtype: Any,
) -> _Scores:
    rows = jnp.where(predicted[..., None], logits, 0).astype(dtype)
    maximum = jax.lax.stop_gradient(rows.max(axis=-1))
    shifted = rows - maximum[..., None]
    log_sum = jnp.log(jnp.exp(shifted).sum(axis=-1))
    # A masked sum, since indexing a sharded vocabulary would all-gather the logits.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])[None, None]
    target_logit = jnp.where(is_target, shifted, 0).sum(axis=-1)
    return _Scores(log_sum - target_logit, maximum + log_sum)
