"""Adds the memory's losses to a supervised loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl._dtypes import wide_dtype
from jax_impl._masks import as_mask
from twinspec.checks import check_array
from twinspec.distill import NO_LABEL
from twinspec.memory import LOSS_WEIGHT, bad_count, check_joint


def prompt_mask(
    labels: Int[Array, "B T"], attention_mask: Shaped[Array, "B T"] | None = None
) -> Bool[Array, "B T"]:
    """Marks each example's prompt: the attended positions before its first label.

    Args:
        labels: `[B, T]` token ids, with -100 where there is no label.
        attention_mask: `[B, T]`, 1 for the attended positions. Labels elsewhere are ignored.

    Returns:
        A boolean `[B, T]` mask. It is false throughout for an example without a label.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import prompt_mask
        >>> prompt_mask(jnp.array([[-100, -100, 7, -100], [-100, -100, -100, -100]])).tolist()
        [[True, True, False, False], [False, False, False, False]]
    """
    check_array("labels", labels, "integer", ("B", "T"), empty=True)
    check_array("attention_mask", attention_mask, "any", labels.shape)
    attended = True if attention_mask is None else as_mask("attention_mask", attention_mask)
    first_label = jnp.argmax((labels != NO_LABEL) & attended, axis=1, keepdims=True)
    return (jnp.arange(labels.shape[1])[None] < first_label) & attended


def joint_loss(
    supervised: Float[Array, ""],
    memory: Float[Array, "B"],
    tokens: Int[Array, "B"],
    *,
    num_items_in_batch: Array | float | None = None,
    weight: float = LOSS_WEIGHT,
) -> Float[Array, ""]:
    """Adds the memory's losses to a supervised loss, weighting each example by its number of labels.

        loss = supervised + weight * sum(memory * tokens) / num_items_in_batch

    If `supervised` is divided by the same count, the losses of micro-batches add up to that of the whole
    batch.

    Args:
        supervised: The supervised loss, a scalar.
        memory: Each example's memory loss, `[B]`, such as the sum of `WriteReadOutput.per_example` and
            `ReaderOutput.per_example`. It may hold anything where `tokens` is 0.
        tokens: Each example's number of labels, `[B]`.
        num_items_in_batch: The number of labels in the whole optimizer step. It defaults to `sum(tokens)`.
        weight: The weight of the memory's losses. It is static under `jit`.

    Returns:
        The loss, a scalar in at least float32.

    Raises:
        ValueError: If `num_items_in_batch` is negative or not finite, or is 0 while there are labels.
            Under `jit`, the loss is NaN instead.

    Examples:
        This is `1 + 0.05 * (2 * 3 + 4 * 1) / 4`.

        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import joint_loss
        >>> memory, tokens = jnp.array([2.0, 4.0]), jnp.array([3, 1])
        >>> round(joint_loss(jnp.array(1.0), memory, tokens).item(), 4)
        1.125
    """
    check_joint(supervised, memory, tokens, weight)
    total = tokens.sum() if num_items_in_batch is None else num_items_in_batch
    dtype = wide_dtype(supervised, memory)
    weighted = jnp.sum(jnp.asarray(memory, dtype) * tokens.astype(dtype), where=tokens > 0)
    is_valid = ((total > 0) & jnp.isfinite(total)) | ((total == 0) & jnp.all(tokens == 0))
    if not (isinstance(is_valid, jax.core.Tracer) or is_valid):
        raise bad_count(float(total))
    divisor = jnp.where(total > 0, total, 1).astype(dtype)
    return jnp.asarray(supervised, dtype) + jnp.where(
        is_valid, weight * weighted / divisor, jnp.nan
    )
