"""Where the documents of a packed row begin, also from one call to the next, and what keeps them apart."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_impl.memory._network import Weights
from jax_impl.memory._packing import restarts_of
from jax_impl.memory._sweep import select
from twinspec.memory import NO_SEGMENT, MemoryState


class Documents(NamedTuple):
    """The documents of one call.

    Attributes:
        ids: Each token's id.
        is_new: Whether a row's first token begins a document, rather than continuing the state's.
        last_id: The next `MemoryState.segment_id`.
        invalid: Whether a row's first id is lower than the state's, and whether the ids are positions.
    """

    ids: Int[Array, "B T"]
    is_new: Bool[Array, "B"]
    last_id: Int[Array, "B"]
    invalid: Bool[Array, "2 B"]


def find_documents(
    state: MemoryState[Array],
    mask: Bool[Array, "B T"],
    segment_ids: Int[Array, "B T"] | None,
    position_ids: Int[Array, "B T"] | None,
) -> Documents | None:
    before = state.segment_id
    before = jnp.full(len(mask), NO_SEGMENT, jnp.int32) if before is None else before
    rows, has_token = jnp.arange(len(mask)), mask.any(axis=1)
    first, last = jnp.argmax(mask, axis=1), mask.shape[1] - 1 - jnp.argmax(mask[:, ::-1], axis=1)
    if position_ids is not None:
        begins = mask & (jnp.asarray(position_ids) == 0)
        ids = jnp.where(before == NO_SEGMENT, 0, before)[:, None] + jnp.cumsum(begins, 1, jnp.int32)
        is_new, invalid = begins[rows, first], jnp.zeros((2, len(mask)), bool)
    elif segment_ids is not None:
        ids, follows = jnp.asarray(segment_ids, jnp.int32), has_token & (before != NO_SEGMENT)
        pairs = mask[:, 1:] & mask[:, :-1]
        rises = jnp.count_nonzero(pairs & (ids[:, 1:] == ids[:, :-1] + 1))
        are_positions = jnp.full(len(mask), rises > jnp.maximum(2, jnp.count_nonzero(pairs) // 2))
        is_new = follows & (ids[rows, first] > before)
        invalid = jnp.stack([follows & (ids[rows, first] < before), are_positions])
    else:
        return None
    return Documents(ids, is_new, jnp.where(has_token, ids[rows, last], before), invalid)


def restarted(
    state: MemoryState[Array], rows: Bool[Array, "B"], initial: Weights
) -> MemoryState[Array]:
    """The state, with these rows at the start of a document."""
    return state._replace(
        weights=select(
            rows,
            [x.astype(w.dtype) for x, w in zip(initial, state.weights, strict=True)],
            state.weights,
        ),
        momentum=[jnp.where(rows[:, None, None], 0, layer) for layer in state.momentum],
        position=jnp.where(rows, 0, state.position),
    )


def without_non_finite(
    values: Sequence[Float[Array, "B T *D"]], documents: Documents, mask: Bool[Array, "B T"]
) -> tuple[list[Array], Bool[Array, "B T"]]:
    """Zeroes the tokens with a NaN or an infinity, and marks them and the rest of their documents.

    Documents may share a chunk, whose matrix products would spread a NaN to all of them.
    """
    finite = jnp.stack([jnp.isfinite(x).reshape(*mask.shape, -1).all(axis=2) for x in values])
    is_bad, tokens = mask & ~finite.all(axis=0), jnp.arange(mask.shape[1])[None]
    latest_bad = jax.lax.cummax(jnp.where(is_bad, tokens, -1), axis=1)
    start = jax.lax.cummax(jnp.where(restarts_of(documents.ids, mask), tokens, 0), axis=1)
    cleaned = [jnp.where(is_bad if x.ndim == 2 else is_bad[..., None], 0, x) for x in values]
    return cleaned, latest_bad >= start
