"""Makes a `TeacherTopK` from a live teacher's logits, and fits one to a smaller vocabulary."""

import math
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_impl._masks import has_values
from torch_impl._sums import wide_dtype
from torch_impl.distill._inputs import as_tensor
from twinspec.checks import check_number
from twinspec.distill import (
    EMPTY_SLOT,
    TeacherTopK,
    at_temperature,
    bad_kept_id,
    check_restriction,
    check_teacher_record,
    check_top_k,
)


def teacher_top_k(
    logits: Float[Tensor, "*batch V"], k: int, temperature: float = 1.0
) -> TeacherTopK[Tensor]:
    """Reduces a teacher's logits to its `k` likeliest tokens and the probability of all others.

    The tail is summed over the other tokens rather than subtracted from 1, so a small one is accurate.

        p         = softmax(logits / temperature)
        ids       = the k tokens of highest p
        logp      = log(p[ids])
        tail_mass = the sum of p over all other tokens

    Args:
        logits: The teacher's logits, `[*batch, V]`. No gradient flows back to them.
        k: How many tokens to keep, from 1 to V. Ties go to the lower id.
        temperature: A positive number. Pass the same one to `bucket_loss`.

    Returns:
        A `TeacherTopK` with `ids` and `logp` of shape `[*batch, k]`, likeliest first, and `tail_mass`
        of shape `[*batch]`. Its floats are float32, or float64 if the logits are.

    Examples:
        >>> import torch
        >>> from torch_impl.distill import teacher_top_k
        >>> logits = torch.tensor([[1.0, 4.0, 3.0]]).log()  # p = [1/8, 4/8, 3/8]
        >>> teacher = teacher_top_k(logits, k=2)
        >>> teacher.ids.tolist(), round(teacher.tail_mass.item(), 4)
        ([[1, 2]], 0.125)
    """
    logits = as_tensor(logits).detach()
    check_top_k(logits, k)
    check_number("temperature", temperature, zero=False)
    teacher = _top_k(logits, k, temperature)
    is_plain = temperature == 1 or torch.compiler.is_compiling()  # which cannot create a class
    return teacher if is_plain else at_temperature(teacher, temperature)


def restrict_vocabulary(
    teacher: TeacherTopK[Any], kept_ids: Int[Tensor, "V_kept"]
) -> TeacherTopK[Tensor]:
    """Adapts a teacher to a student whose head is `head[kept_ids]`.

    The probability of each token that is not kept moves to the tail, and its slot becomes empty. A
    position that keeps none of its tokens has no teacher. The caller must renumber any labels.

    Args:
        teacher: A teacher over the whole vocabulary.
        kept_ids: The distinct ids that the student keeps, `[V_kept]`, in the order of its head's rows.

    Returns:
        A `TeacherTopK` of the same shapes, whose ids are indices into `kept_ids`.

    Raises:
        ValueError: If `kept_ids` holds a negative or repeated id. Under `torch.compile` that gives a NaN
            `tail_mass` instead.

    Examples:
        Token 7 is not kept, and token 3 becomes token 1.

        >>> import torch
        >>> from torch_impl.distill import TeacherTopK, restrict_vocabulary
        >>> teacher = TeacherTopK([[7, 3]], torch.tensor([[0.5, 0.25]]).log(), [0.25])
        >>> restricted = restrict_vocabulary(teacher, kept_ids=[9, 3, 4])
        >>> restricted.ids.tolist(), round(restricted.tail_mass.item(), 4)
        ([[-1, 1]], 0.75)
    """
    check_teacher_record(teacher)
    device = next((x.device for x in (*teacher, kept_ids) if isinstance(x, Tensor)), None)
    teacher = type(teacher)(*(as_tensor(field, device=device) for field in teacher))
    kept_ids = as_tensor(kept_ids, device=device)
    check_restriction(teacher, kept_ids)
    return _restrict(teacher, kept_ids)


def _top_k(logits: Float[Tensor, "*batch V"], k: int, temperature: float) -> TeacherTopK[Tensor]:
    rows = logits.reshape(-1, logits.shape[-1])
    ids = _stable_top_k(rows, k)
    dtype = wide_dtype(rows.dtype)
    top = rows.gather(-1, ids).to(dtype)
    rest = (rows - top[:, :1]).scatter_(-1, ids, -math.inf)
    tail = (rest if temperature == 1 else rest.div_(temperature)).exp_().sum(-1, keepdim=True)
    top = (top - top[:, :1]) / temperature
    others = top[:, 1:].exp().sum(-1, keepdim=True) + tail  # The likeliest token adds 1.
    batch = logits.shape[:-1]
    return TeacherTopK(
        ids.reshape(*batch, k),
        (top - others.log1p()).reshape(*batch, k),
        (tail / (1 + others)).reshape(batch),
    )


def _restrict(teacher: TeacherTopK[Tensor], kept_ids: Int[Tensor, "V_kept"]) -> TeacherTopK[Tensor]:
    sorted_kept, new_ids = kept_ids.long().sort()
    is_bad = (sorted_kept < 0) | (sorted_kept.diff(prepend=sorted_kept[:1] - 1) == 0)
    if has_values(is_bad) and is_bad.any():
        raise bad_kept_id(int(sorted_kept[is_bad][0]))

    ids = teacher.ids.long().contiguous()
    nearest = torch.searchsorted(sorted_kept, ids).clamp(max=len(sorted_kept) - 1)
    is_kept = sorted_kept[nearest] == ids
    sorted_ids, order = ids.sort(dim=-1, stable=True)
    starts_run = sorted_ids.diff(dim=-1, prepend=sorted_ids[..., :1] - 1) != 0
    is_first = torch.zeros_like(is_kept).scatter(-1, order, starts_run)
    is_dropped = (ids >= 0) & ~is_kept
    logp = teacher.logp.detach().to(wide_dtype(teacher.logp.dtype))
    dropped = torch.where(is_dropped & is_first, logp.exp(), 0).sum(-1)
    return type(teacher)(
        torch.where(is_kept, new_ids[nearest], ids.clamp(max=EMPTY_SLOT)),
        logp.masked_fill(is_dropped, -math.inf),
        torch.where(is_bad.any(), math.nan, teacher.tail_mass.detach() + dropped),
        teacher.present,
    )


def _stable_top_k(rows: Float[Tensor, "N V"], k: int) -> Int[Tensor, "N K"]:
    """Breaks ties by the lower id. `topk` has no fixed rule, and 16-bit logits have many ties."""
    vocabulary = rows.shape[-1]
    values, ids = rows.topk(min(k + 1, vocabulary))
    threshold, has_tie = values[:, k - 1 : k], (values[:, k - 1 : k] == values[:, k:]).any(-1)
    values, ids = values[:, :k], ids[:, :k]
    tied = (
        has_tie.nonzero()[:, 0] if has_values(rows) else torch.arange(len(rows), device=ids.device)
    )
    priority = torch.arange(vocabulary, 0, -1, dtype=torch.int32, device=ids.device)
    lowest_tied = torch.where(rows[tied] == threshold[tied], priority, 0).topk(k).indices
    tie_rank = (values[tied] == threshold[tied]).cumsum(-1) - 1
    ids[tied] = torch.where(tie_rank >= 0, lowest_tied.gather(-1, tie_rank.clamp(min=0)), ids[tied])
    ids, order = ids.sort(-1)
    return ids.gather(-1, values.gather(-1, order).argsort(dim=-1, descending=True, stable=True))
