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
    """The attended positions before the first label. An example without a label has none.

    Example:
        >>> prompt_mask(jnp.array([[-100, -100, 7, -100], [-100] * 4])).astype(int).tolist()
        [[1, 1, 0, 0], [0, 0, 0, 0]]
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
    """`supervised + weight * sum(memory * tokens) / num_items_in_batch`, which adds over micro-batches.

    The arguments are those of `torch_impl.memory.joint_loss`. `weight` is static.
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
