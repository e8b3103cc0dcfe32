"""Makes a `TeacherTopK` from a live teacher's logits, and fits one to a smaller vocabulary."""

import math
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_impl._masks import has_values
from torch_impl.distill._inputs import as_tensor
from twinspec.checks import check_number
from twinspec.distill import (
    EMPTY_SLOT,
    TeacherTopK,
    bad_kept_id,
    check_restriction,
    check_teacher_record,
    check_top_k,
)


def teacher_top_k(
    logits: Float[Tensor, "*batch V"], k: int, temperature: float = 1.0
) -> TeacherTopK[Tensor]:
    """Cut `softmax(logits / temperature)` down to its `k` likeliest tokens and a tail.

    Example:
        >>> teacher = teacher_top_k(torch.tensor([[1.0, 4.0, 3.0]]).log(), k=1)
        >>> teacher.ids.tolist(), round(teacher.tail_mass.item(), 6)
        ([[1]], 0.5)

    Args:
        logits: The teacher's. No gradient flows back to them.
        k: How many tokens to keep. Of equal logits, the lower id comes first.
        temperature: Give `bucket_loss` the same one.

    Returns:
        The tokens, likeliest first, in float32 or wider. The tail is summed over the other tokens,
        so it keeps its digits however small it is.
    """
    logits = as_tensor(logits).detach()
    check_top_k(logits, k)
    check_number("temperature", temperature, zero=False)
    rows = logits.reshape(-1, logits.shape[-1])
    ids = _likeliest(rows, k)
    dtype = torch.promote_types(rows.dtype, torch.float32)
    top = rows.gather(-1, ids).to(dtype)
    rest = (rows - top[:, :1]).scatter_(-1, ids, -math.inf)
    tail = (rest if temperature == 1 else rest.div_(temperature)).exp_().sum(-1, keepdim=True)
    top = (top - top[:, :1]) / temperature
    others = top[:, 1:].exp().sum(-1, keepdim=True) + tail  # beside the likeliest token's 1
    batch = logits.shape[:-1]
    return TeacherTopK(
        ids.reshape(*batch, k),
        (top - others.log1p()).reshape(*batch, k),
        (tail / (1 + others)).reshape(batch),
    )


def restrict_vocabulary(
    teacher: TeacherTopK[Any], kept_ids: Int[Tensor, "V_kept"]
) -> TeacherTopK[Tensor]:
    """Fit a teacher to a student whose head is `head[kept_ids]`. Other tokens join the tail.

    Example:
        >>> teacher = TeacherTopK([[7, 3]], torch.tensor([[0.5, 0.25]]).log(), [0.25])
        >>> kept = restrict_vocabulary(teacher, [9, 3, 4])
        >>> kept.ids.tolist(), kept.tail_mass.tolist()
        ([[-1, 1]], [0.75])

    Args:
        teacher: Over the whole vocabulary.
        kept_ids: Distinct ids, in the order of the student's rows.

    Returns:
        A teacher whose ids are places in `kept_ids`. Labels must be renumbered likewise. A position
        that keeps none of its tokens has no teacher.
    """
    check_teacher_record(teacher)
    device = next((x.device for x in (*teacher, kept_ids) if isinstance(x, Tensor)), None)
    teacher = TeacherTopK(*(as_tensor(field, device=device) for field in teacher))
    kept_ids = as_tensor(kept_ids, device=device)
    check_restriction(teacher, kept_ids)
    rising, places = kept_ids.long().sort()
    is_bad = (rising < 0) | (rising.diff(prepend=rising[:1] - 1) == 0)
    if has_values(is_bad) and is_bad.any():
        raise bad_kept_id(int(rising[is_bad][0]))

    ids = teacher.ids.long().contiguous()
    nearest = torch.searchsorted(rising, ids).clamp(max=len(rising) - 1)
    is_kept = rising[nearest] == ids
    by_id, order = ids.sort(dim=-1, stable=True)
    leads_run = by_id.diff(dim=-1, prepend=by_id[..., :1] - 1) != 0
    is_first = torch.zeros_like(is_kept).scatter(-1, order, leads_run)
    is_dropped = (ids >= 0) & ~is_kept
    logp = teacher.logp.detach().to(torch.promote_types(teacher.logp.dtype, torch.float32))
    dropped = torch.where(is_dropped & is_first, logp.exp(), 0).sum(-1)
    return TeacherTopK(
        torch.where(is_kept, places[nearest], ids.clamp(max=EMPTY_SLOT)),
        logp.masked_fill(is_dropped, -math.inf),
        torch.where(is_bad.any(), math.nan, teacher.tail_mass.detach() + dropped),
        teacher.present,
    )


def _likeliest(rows: Float[Tensor, "N V"], k: int) -> Int[Tensor, "N K"]:
    """`topk` breaks ties in no fixed way, and 16-bit logits have many."""
    vocabulary = rows.shape[-1]
    values, ids = rows.topk(min(k + 1, vocabulary))
    edge, is_cut = values[:, k - 1 : k], (values[:, k - 1 : k] == values[:, k:]).any(-1)
    values, ids = values[:, :k], ids[:, :k]
    cut = is_cut.nonzero()[:, 0] if has_values(rows) else torch.arange(len(rows), device=ids.device)
    countdown = torch.arange(vocabulary, 0, -1, dtype=torch.int32, device=ids.device)
    lowest_tied = torch.where(rows[cut] == edge[cut], countdown, 0).topk(k).indices
    place = (values[cut] == edge[cut]).cumsum(-1) - 1
    ids[cut] = torch.where(place >= 0, lowest_tied.gather(-1, place.clamp(min=0)), ids[cut])
    ids, order = ids.sort(-1)
    return ids.gather(-1, values.gather(-1, order).argsort(dim=-1, descending=True, stable=True))
