"""A fixed number of slots that stand in for attention over the prompt."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from jax_impl._masks import as_mask, nan_if_bad
from jax_impl.memory._network import unit, widen
from twinspec.checks import check_integer
from twinspec.memory import SHARPNESS, SLOTS, ReaderOutput, Slots, check_prompt, check_queries


class SlotReader(nnx.Module):
    """Pools a prompt's attention keys and values into a fixed number of slots, and reads them by content.

    Of `n` observed tokens, the one of rank `r` goes to slot `floor(r * slots / n)`. A slot holds the mean
    key and the mean value of its tokens. Over the filled slots, a query reads

        softmax((1 + softplus(sharpness)) * cosine(query, slot keys)) @ slot values

    where `sharpness` is learned for each query head, and starts at 4. Several query heads may share a
    key head, as in grouped-query attention.

    Args:
        heads: The number of query heads.
        slots: The number of slots.
        param_dtype: The dtype of `sharpness`.

    Examples:
        Four tokens go into two slots. The first query is as similar to one slot as to the other, and the
        second matches the first slot.

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_impl.memory import SlotReader
        >>> keys = jnp.array([[[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]]])
        >>> values = jnp.array([[[[1.0], [3.0], [5.0], [7.0]]]])
        >>> queries = jnp.array([[[[1.0, 1.0], [1.0, 0.0]]]])
        >>> reader, observed = SlotReader(slots=2), jnp.ones((1, 4))
        >>> slots = reader.write(keys, values, observed)
        >>> slots.values.flatten().tolist()
        [2.0, 6.0]
        >>> [round(x, 2) for x in reader.read(queries, slots).flatten().tolist()]
        [4.0, 2.03]

        Attention over the four tokens gives 4.0 and 3.32, which the loss compares with those reads.

        >>> compare = nnx.jit(lambda reader, answers: reader(queries, keys, values, observed, answers))
        >>> out = compare(reader, jnp.ones((1, 2)))
        >>> round(out.loss.item(), 2)
        0.84

    References:
        Graves et al., [Hybrid computing using a neural network with dynamic external
        memory](https://www.nature.com/articles/nature20101), 2016
    """

    def __init__(
        self, heads: int = 1, slots: int = SLOTS, *, param_dtype: Any = jnp.float32
    ) -> None:
        check_integer("heads", heads, 1)
        check_integer("slots", slots, 1)
        self.slots = slots
        self.sharpness = nnx.Param(jnp.full(heads, SHARPNESS, param_dtype))

    def write(
        self,
        keys: Float[Array, "B kv_heads T Dk"],
        values: Float[Array, "B kv_heads T Dv"],
        observed: Shaped[Array, "B T"],
    ) -> Slots[Array]:
        """Pools the observed tokens into the slots.

        Args:
            keys: The prompt's keys, `[B, kv_heads, T, Dk]`.
            values: The prompt's values, `[B, kv_heads, T, Dv]`.
            observed: `[B, T]`, 1 for the prompt's tokens. The others may hold anything.

        Returns:
            The `Slots`, in at least float32. With fewer tokens than slots, some stay empty.
        """
        check_prompt(keys, values, observed)
        values = nan_if_bad(values, observed)
        observed = jnp.asarray(as_mask("observed", observed))
        ranks = jnp.cumsum(observed, axis=1) - 1
        count = observed.sum(axis=1, keepdims=True)
        slot = jnp.where(observed, ranks * self.slots // jnp.maximum(count, 1), -1)
        members = jax.nn.one_hot(slot, self.slots, dtype=widen(keys).dtype)
        sizes = members.sum(axis=1)
        keys, values = (
            jnp.einsum("bts,bhtd->bhsd", members, _masked(x, observed))
            / jnp.maximum(sizes, 1)[:, None, :, None]
            for x in (keys, values)
        )
        return Slots(keys, values, sizes > 0)

    def read(
        self, queries: Float[Array, "B heads Q Dk"], slots: Slots[Array]
    ) -> Float[Array, "B heads Q Dv"]:
        """Reads the slots by cosine similarity.

        Args:
            queries: `[B, heads, Q, Dk]`, where `heads` is a multiple of `kv_heads`.
            slots: What `write` returned.

        Returns:
            `[B, heads, Q, Dv]` in the dtype of `queries`. It is 0 for an example without a filled slot.
        """
        sharpness = 1 + jax.nn.softplus(widen(self.sharpness[...]))
        check_queries(queries, slots.keys, len(sharpness))
        scaled = sharpness[None, :, None, None] * unit(widen(queries))
        y = _attend(scaled, unit(slots.keys), slots.values, slots.filled)
        return y.astype(jnp.result_type(queries))

    def __call__(
        self,
        queries: Float[Array, "B heads Q Dk"],
        keys: Float[Array, "B kv_heads T Dk"],
        values: Float[Array, "B kv_heads T Dv"],
        observed: Shaped[Array, "B T"],
        answers: Shaped[Array, "B Q"],
    ) -> ReaderOutput[Array]:
        """Computes the mean squared error between reading the slots and attending to the whole prompt.

        The target is `softmax(queries @ keys^T / sqrt(Dk)) @ values` over the observed tokens, and gets no
        gradient.

        Args:
            queries: `[B, heads, Q, Dk]`, where `heads` is a multiple of `kv_heads`.
            keys: The prompt's keys, `[B, kv_heads, T, Dk]`.
            values: The prompt's values, `[B, kv_heads, T, Dv]`.
            observed: `[B, T]`, 1 for the prompt's tokens. The others may hold anything.
            answers: `[B, Q]`, 1 for the queries that count in the loss. The others may hold anything.

        Returns:
            A `ReaderOutput`, with the loss and each example's error.
        """
        slots = self.write(keys, values, observed)
        check_queries(queries, keys, len(self.sharpness[...]), answers)
        queries = nan_if_bad(queries, answers)
        observed = jnp.asarray(as_mask("observed", observed))
        answers = as_mask("answers", answers) & observed.any(axis=1, keepdims=True)
        queries = _masked(queries, answers)
        target = _attend(
            queries / math.sqrt(queries.shape[-1]),
            _masked(keys, observed),
            _masked(values, observed),
            observed,
        )
        residuals = _masked(self.read(queries, slots) - jax.lax.stop_gradient(target), answers)
        per_answer = (residuals**2).mean(axis=(1, 3))
        counts = answers.sum(axis=1, dtype=per_answer.dtype)
        per_example = per_answer.sum(axis=1) / jnp.maximum(counts, 1)
        return ReaderOutput(per_example.sum() / jnp.maximum(jnp.sign(counts).sum(), 1), per_example)


def _masked(
    x: Float[Array, "B heads T D"], mask: Bool[Array, "B T"]
) -> Float[Array, "B heads T D"]:
    return jnp.where(mask[:, None, :, None], widen(x), 0)


def _attend(queries: Array, keys: Array, values: Array, allowed: Bool[Array, "B T"]) -> Array:
    """Softmax attention. A row that allows no position attends to all, whose values are then 0."""
    keys, values = (jnp.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    blocked = ~allowed & allowed.any(axis=1, keepdims=True)
    scores = jnp.where(
        blocked[:, None, None], -jnp.inf, jnp.einsum("bhqd,bhtd->bhqt", queries, keys)
    )
    return jax.nn.softmax(scores) @ values if scores.size else scores @ values
