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
    """Content-based reading, as in the differentiable neural computer (Graves et al., 2016).

    Of `n` observed tokens, number `r` goes to slot `floor(r * slots / n)`, which holds its tokens' mean
    key and value. A query reads `softmax(sharpness * cosine(query, keys))` of the values, where each
    head's sharpness is `1 + softplus(parameter)`. Several query heads may share a key head.

    Example:
        >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 2, 10, 4))
        >>> prompt = jnp.arange(10)[None] < 7
        >>> SlotReader(heads=2, slots=4)(q, k, v, prompt, ~prompt).loss.shape
        ()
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
        """0 where no slot is filled."""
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
        """The mean squared error of the answers' reads, against detached attention over the prompt."""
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
