"""Where the documents of a packed row begin, also from one call to the next, and what keeps them apart."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_impl.memory._network import Weights
from torch_impl.memory._packing import restarts_of
from torch_impl.memory._sweep import select
from twinspec.memory import NO_SEGMENT, MemoryState


class Documents(NamedTuple):
    """The documents of one call.

    Attributes:
        ids: Each token's id.
        is_new: Whether a row's first token begins a document, rather than continuing the state's.
        last_id: The next `MemoryState.segment_id`.
        invalid: Whether a row's first id is lower than the state's, and whether the ids are positions.
    """

    ids: Int[Tensor, "B T"]
    is_new: Bool[Tensor, "B"]
    last_id: Int[Tensor, "B"]
    invalid: Bool[Tensor, "2 B"]


def find_documents(
    state: MemoryState[Tensor],
    mask: Bool[Tensor, "B T"],
    segment_ids: Int[Tensor, "B T"] | None,
    position_ids: Int[Tensor, "B T"] | None,
) -> Documents | None:
    before = state.segment_id
    before = torch.full_like(state.position, NO_SEGMENT) if before is None else before
    has_id, has_token, counts = before != NO_SEGMENT, mask.any(1), mask.cumsum(1)
    is_first = mask & (counts == 1)
    if position_ids is not None:
        begins = mask & (torch.as_tensor(position_ids, device=mask.device) == 0)
        ids = torch.where(has_id, before, 0)[:, None] + begins.cumsum(1)
        is_new, invalid = (begins & is_first).any(1), mask.new_zeros(2, len(mask))
    elif segment_ids is not None:
        ids = torch.as_tensor(segment_ids, device=mask.device).long()
        change = ((ids * is_first).sum(1) - before) * (has_id & has_token)
        pairs = mask[:, 1:] & mask[:, :-1]
        rises = (pairs & (ids.diff() == 1)).sum()
        are_positions = (rises >= 3) & (2 * rises > pairs.sum())
        is_new, invalid = change > 0, torch.stack([change < 0, are_positions.expand(len(mask))])
    else:
        return None
    last = (ids * (mask & (counts == counts[:, -1:]))).sum(1)
    return Documents(ids, is_new, torch.where(has_token, last, before).int(), invalid)


def restarted(
    state: MemoryState[Tensor], rows: Bool[Tensor, "B"], initial: Weights
) -> MemoryState[Tensor]:
    """The state, with these rows at the start of a document."""
    return MemoryState(
        select(rows, initial, state.weights),
        [layer.masked_fill(rows[:, None, None], 0) for layer in state.momentum],
        state.chunk_start,
        state.position.masked_fill(rows, 0),
        *state[4:],
    )


def without_non_finite(
    values: Sequence[Float[Tensor, "B T *D"]], documents: Documents, mask: Bool[Tensor, "B T"]
) -> tuple[list[Tensor], Bool[Tensor, "B T"]]:
    """Zeroes the tokens with a NaN or an infinity, and marks them and the rest of their documents.

    Documents may share a chunk, whose matrix products would spread a NaN to all of them.
    """
    total = sum(x.detach().reshape(*mask.shape, -1).sum(2, dtype=torch.float32) for x in values)
    is_bad = mask & ~torch.as_tensor(total).isfinite()
    number = restarts_of(documents.ids, mask).cumsum(1) + 1
    cleaned = [x.masked_fill(is_bad if x.ndim == 2 else is_bad[..., None], 0) for x in values]
    return cleaned, (number * is_bad).cummax(1).values == number
