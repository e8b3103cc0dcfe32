"""A batch's optional entries, and the count of a step's tokens."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jax_impl._masks import as_mask
from jax_impl.training._token_loss import next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.training import TokenCounts, check_batch, micro_batches

Batch: TypeAlias = Mapping[str, Any]


def count_tokens(
    batches: Batch | Sequence[Batch], axis_name: Hashable | None = None
) -> TokenCounts[Array]:
    """Count a step's tokens, so that its gradient is that of their mean.

    Example:
        >>> batches = [{"tokens": jnp.array([[1, 2, 3]])}, {"tokens": jnp.array([[4, 5]])}]
        >>> float(count_tokens(batches).normalizer)
        3.0

    Args:
        batches: One batch, or a list of micro-batches.
        axis_name: Inside `shard_map` or `pmap`, the axis that gradients are averaged over. Global
            arrays under `jit` need none.
    """
    parts = list(map(completed, micro_batches(batches)))
    targets = jnp.concatenate(
        [(next_token_targets(x["tokens"], x["mask"]) != NO_LABEL).sum(axis=1) for x in parts]
    )
    lengths = jnp.concatenate([x["attention_mask"].sum(axis=1) for x in parts])
    sums = jnp.stack([targets.sum(), lengths.sum(), jnp.count_nonzero(lengths)])
    most = lengths.max(initial=0)
    least = jnp.min(lengths, where=lengths > 0, initial=jnp.iinfo(lengths.dtype).max)
    ranks = 1
    if axis_name is not None:
        sums = jax.lax.psum(sums, axis_name)
        ranks = jax.lax.axis_size(axis_name)
        least = jax.lax.pmin(least, axis_name)
        most = jax.lax.pmax(most, axis_name)
    means = sums[:2] / jnp.maximum(sums[2], 1)
    return TokenCounts(sums[0] / ranks, sums[0], means[0], means[1], jnp.minimum(least, most), most)


def completed(batch: Batch) -> dict[str, Any]:
    """Its arrays, with boolean masks throughout and a frame axis on the images. NumPy's stay NumPy's.

    Padding neither predicts nor is predicted, so zeros may be added along any axis.
    """
    check_batch(batch)
    found = {key: x for key, x in batch.items() if isinstance(x, jax.Array) or _is_numeric(x)}

    def mask(name: str, default: Any) -> Any:
        return as_mask(f"batch[{name!r}]", found.get(name, default))

    shape = batch["tokens"].shape
    attended = found["attention_mask"] = mask("attention_mask", np.ones(shape, bool))
    follows = attended[:, np.arange(shape[1]) - 1] & (np.arange(shape[1]) > 0)[None]
    found["mask"] = mask("mask", attended) & attended & follows
    if "teacher_ids" in found:
        found["teacher_present"] = mask("teacher_present", np.ones(shape, bool))
    if "images" in found:
        images = found["images"]
        shown = mask("image_mask", np.ones(images.shape[:-3], bool))
        found["images"], found["image_mask"] = (
            (images, shown) if images.ndim == 5 else (images[:, None], shown[:, None])
        )
    return found


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"
