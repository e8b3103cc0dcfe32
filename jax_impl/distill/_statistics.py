"""Reduces each row of logits to the few statistics that its score depends on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.distill._shards import Axes, all_reduce, all_sum, vocabulary_size
from jax_impl.distill._targets import Targets


class RowStatistics(NamedTuple):
    """What the score needs to know about each row of logits, over the whole vocabulary.

    Attributes:
        top: The logits of the teacher's ids, and -inf in an empty slot.
        label: The label's logit.
        tail_max: The largest logit in the tail.
        tail_sum: The sum of `exp(logit - tail_max)` over the tail.
    """

    top: Float[Array, "C K"]
    label: Float[Array, "C"]
    tail_max: Float[Array, "C"]
    tail_sum: Float[Array, "C"]


def row_statistics(
    logits: Float[Array, "C V"], targets: Targets, local: Targets, shard: Axes
) -> tuple[RowStatistics, Float[Array, "C V"]]:
    """Returns the statistics, and the tail's `exp(logit - tail_max)`.

    `local` is `targets` with indices into this device's shard of the vocabulary.
    """
    row = jnp.arange(len(logits))
    top_index, label_index = (row[:, None], local.ids), (row, local.label)
    top = logits.at[top_index].get(mode="fill", fill_value=0)
    label = logits.at[label_index].get(mode="fill", fill_value=0)
    tail = logits.at[top_index].set(-jnp.inf, mode="drop")
    tail_max = jnp.maximum(tail.max(-1), jnp.finfo(tail.dtype).min)  # finite if the tail is empty
    tail_max = all_reduce(tail_max, shard, jax.lax.pmax)
    tail_exp = jnp.exp(tail - tail_max[:, None])
    top, label, tail_sum = all_sum((top, label, tail_exp.sum(-1)), shard)
    top = jnp.where(targets.ids < vocabulary_size(logits.shape[1], shard), top, -jnp.inf)
    return RowStatistics(top, label, tail_max, tail_sum), tail_exp
