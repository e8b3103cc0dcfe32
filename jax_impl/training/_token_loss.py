"""Next-token cross-entropy with a z-loss and auxiliary losses."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from twinspec.distill import NO_LABEL
from twinspec.training import (
    TokenLossOutput,
    bad_normalizer,
    bad_token,
    check_token_loss,
    check_tokens,
)


def next_token_targets(
    tokens: Int[Array, "B T"], mask: Shaped[Array, "B T"] | None = None
) -> Int[Array, "B T"]:
    """The token that each position predicts, or -100. They fit `bucket_loss` as its `labels`.

    Example:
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
    """Position `t` predicts token `t + 1`, where `mask[t + 1]` holds and that token is not -100.

        cross_entropy = sum(logsumexp(logits) - logits[target]) / normalizer
        z_loss        = sum(logsumexp(logits)^2) / normalizer          (Chowdhery et al., 2022)
        loss          = cross_entropy + z_weight * z_loss + aux_weight * sum(aux_losses) * share

    The arguments are those of `torch_impl.training.token_loss`, and the two weights are static. Any
    axis of the logits may be sharded.

    Example:
        >>> jnp.exp(token_loss(jnp.zeros((1, 3, 4)), jnp.array([[0, 1, 2]])).loss).item()
        4.0

    Raises:
        ValueError: For a bad shape, or a token outside the vocabulary. Under `jit` that token makes
            the loss NaN.
    """
    labels = next_token_targets(tokens, mask)
    logits = jnp.asarray(logits)
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    extra = [jnp.asarray(loss, dtype) for loss in aux_losses]
    given = None if normalizer is None else jnp.asarray(normalizer, dtype)
    check_token_loss(logits, tokens, z_weight, extra, aux_weight, given)
    scored, vocabulary = labels != NO_LABEL, logits.shape[-1]
    count = scored.sum(dtype=dtype)
    divisor = jnp.where(count == 0, 1, count if given is None else given)
    strays = scored & ((labels < 0) | (labels >= vocabulary))
    sound = ~strays.any() & (divisor > 0) & (divisor < jnp.inf)
    if not isinstance(sound, jax.core.Tracer) and not sound:
        for row, position in jnp.argwhere(strays)[:1].tolist():
            raise bad_token(row, position + 1, int(labels[row, position]), vocabulary)
        raise bad_normalizer(float(divisor))
    scale = jnp.where(sound, 1 / divisor, jnp.nan)

    rows = jnp.where(scored[..., None], logits, 0).astype(dtype)
    peak = jax.lax.stop_gradient(rows.max(axis=-1))
    shifted = rows - peak[..., None]
    log_sum = jnp.log(jnp.exp(shifted).sum(axis=-1))
    # A sum, since a gather along a sharded vocabulary would collect it.
    is_label = labels[..., None] == jnp.arange(vocabulary)[None, None]
    picked = jnp.where(is_label, shifted, 0).sum(axis=-1)
    surprise = jnp.where(scored, log_sum - picked, 0)
    squares = jnp.where(scored, peak + log_sum, 0) ** 2
    scores = surprise + z_weight * squares if z_weight else surprise
    aux_loss = sum(extra, jnp.zeros((), dtype))
    loss = scale * scores.sum() + aux_weight * aux_loss * (1 if given is None else count * scale)
    loss = nan_if_bad(loss, mask)
    parts = scale * surprise.sum(), scale * squares.sum(), aux_loss
    return TokenLossOutput(loss, jax.lax.stop_gradient(scores), count, *parts)
