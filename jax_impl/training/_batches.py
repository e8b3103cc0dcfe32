"""Counts a step's tokens, and fills in a batch's optional entries."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jax_impl._masks import as_mask
from jax_impl.training._token_loss import next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.training import TokenCounts, check_batch, micro_batches

Batch: TypeAlias = Mapping[str, Any]


class LocalCounts(NamedTuple):
    """The counts of one device's micro-batches. The extremes are over its sequences."""

    sequences: Int[Array, ""]
    supervised: Int[Array, ""]
    unpadded: Int[Array, ""]
    least_unpadded: Int[Array, ""]
    most_unpadded: Int[Array, ""]


def count_tokens(
    batches: Batch | Sequence[Batch], axis_name: Hashable | None = None
) -> TokenCounts[Array]:
    """Count the tokens of a whole step, so that its gradient is that of their mean loss.

    Divide each micro-batch's summed loss by the `normalizer`, add the micro-batches' gradients,
    and average over the data-parallel devices:

        normalizer = supervised tokens of all micro-batches and devices / size of axis_name

    Args:
        batches: One batch, or a list of micro-batches.
        axis_name: Inside `shard_map` or `pmap`, the axis that gradients are averaged over. Global
            arrays under `jit` need none.

    Returns:
        The normalizer and the statistics of the sequences, as scalar arrays.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.training import count_tokens
        >>> batches = [{"tokens": jnp.array([[1, 2, 3]])}, {"tokens": jnp.array([[4, 5]])}]
        >>> float(count_tokens(batches).normalizer)  # nothing predicts a row's first token
        3.0
    """
    return reduce_counts(local_counts(micro_batches(batches)), axis_name)


def local_counts(batches: Sequence[Batch]) -> LocalCounts:
    texts = list(map(complete_batch, batches))
    supervised = jnp.concatenate(
        [(next_token_targets(x["tokens"], x["mask"]) != NO_LABEL).sum(axis=1) for x in texts]
    )
    lengths = jnp.concatenate([x["attention_mask"].sum(axis=1) for x in texts])
    least = jnp.min(lengths, where=lengths > 0, initial=jnp.iinfo(lengths.dtype).max)
    most = lengths.max(initial=0)
    return LocalCounts(jnp.count_nonzero(lengths), supervised.sum(), lengths.sum(), least, most)


def reduce_counts(local: LocalCounts, axis_name: Hashable | None) -> TokenCounts[Array]:
    """Combine the `LocalCounts` of all devices along the axis."""
    sums = jnp.stack([local.supervised, local.unpadded, local.sequences])
    least, most, ranks = local.least_unpadded, local.most_unpadded, 1
    if axis_name is not None:
        sums = jax.lax.psum(sums, axis_name)
        ranks = jax.lax.axis_size(axis_name)
        least = jax.lax.pmin(least, axis_name)
        most = jax.lax.pmax(most, axis_name)
    means = sums[:2] / jnp.maximum(sums[2], 1)
    return TokenCounts(sums[0] / ranks, sums[0], means[0], means[1], jnp.minimum(least, most), most)


def complete_batch(batch: Batch) -> dict[str, Any]:
    """Fill in boolean masks and a frame axis on the images, and keep only the numeric arrays.

    Padding neither predicts nor is predicted, so zeros may be added along any axis. NumPy arrays
    stay on the host.
    """
    check_batch(batch)
    result = {key: x for key, x in batch.items() if isinstance(x, jax.Array) or _is_numeric(x)}

    def mask(name: str, default: Any) -> Any:
        return as_mask(f"batch[{name!r}]", result.get(name, default))

    shape = batch["tokens"].shape
    attended = result["attention_mask"] = mask("attention_mask", np.ones(shape, bool))
    has_previous = attended[:, np.arange(shape[1]) - 1] & (np.arange(shape[1]) > 0)[None]
    result["mask"] = mask("mask", attended) & attended & has_previous
    if "teacher_ids" in result:
        result["teacher_present"] = mask("teacher_present", np.ones(shape, bool))
    if "images" in result:
        images = result["images"]
        image_mask = mask("image_mask", np.ones(images.shape[:-3], bool))
        result["images"], result["image_mask"] = (
            (images, image_mask) if images.ndim == 5 else (images[:, None], image_mask[:, None])
        )
    return result


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"
