"""Validates one sequence and converts it to the stored form."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike, NDArray

from twinspec.checks import check_mask
from twinspec.distill import EMPTY_SLOT, MASS_TOLERANCE, TeacherTopK
from twinspec.teacher_cache._manifest import TeacherInfo


def stored_tokens(tokens: ArrayLike, info: TeacherInfo) -> Int[np.ndarray, "T"]:
    """Validates a sequence of tokens, and converts it to the form that a cache stores.

    Call it to reject a bad sequence before the teacher is run on it.

    Args:
        tokens: One or more token ids, `[T]`.
        info: The teacher, whose vocabulary must contain them.

    Returns:
        The ids as an int32 NumPy array, `[T]`.

    Raises:
        ValueError: If `tokens` is empty, is not a vector of integers, or has an id out of range.

    Examples:
        >>> from twinspec.teacher_cache import TeacherInfo, stored_tokens
        >>> info = TeacherInfo(model="tiny", vocab_size=10, k=1)
        >>> stored_tokens([3, 9], info)
        array([3, 9], dtype=int32)
        >>> stored_tokens([3, 10], info)
        Traceback (most recent call last):
        ValueError: tokens holds 10 at position 1, outside the vocabulary of 10
    """
    array = np.asarray(tokens)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"tokens has shape {list(array.shape)} and dtype {array.dtype}; "
            "expected one sequence of one or more token ids"
        )
    _check_range("tokens", array, 0, info)
    return array.astype(np.int32)


def stored_mask(scored: ArrayLike | None, length: int) -> Bool[np.ndarray, "T"]:
    mask = np.ones(length, bool) if scored is None else np.asarray(scored)
    if mask.shape != (length,):
        raise ValueError(f"scored has shape {list(mask.shape)}; expected [{length}], as tokens has")
    check_mask("scored", mask)
    return mask.astype(bool)


def stored_teacher(
    teacher: TeacherTopK[Any], scored: Bool[np.ndarray, "T"], info: TeacherInfo
) -> dict[str, NDArray[Any]]:
    """Returns rows of exactly `k` slots. Repeated ids and unused positions are emptied."""
    length, ids, logp = len(scored), np.asarray(teacher.ids), _float32(teacher.logp)
    tail_mass = _float32(teacher.tail_mass)
    present = np.ones(length, bool) if teacher.present is None else np.asarray(teacher.present)
    check_mask("teacher.present", present)
    present = present.astype(bool)
    if ids.ndim != 2 or len(ids) != length or ids.shape[1] > info.k or ids.dtype.kind not in "iu":
        raise ValueError(
            f"teacher.ids has shape {list(ids.shape)} and dtype {ids.dtype}; expected integers in "
            f"{length} rows, one for each token, of at most k = {info.k}"
        )
    shapes = {
        "logp": (logp, ids.shape),
        "tail_mass": (tail_mass, (length,)),
        "present": (present, (length,)),
    }
    for name, (array, shape) in shapes.items():
        if array.shape != shape:
            raise ValueError(
                f"teacher.{name} has shape {list(array.shape)}; expected {list(shape)}"
            )

    present = present & scored & (ids >= 0).any(-1)
    ids = np.where(present[:, None], ids.astype(np.int64), EMPTY_SLOT)
    _check_range("teacher.ids", ids, EMPTY_SLOT, info)
    order = ids.argsort(-1, kind="stable")
    repeated = np.zeros(ids.shape, bool)
    np.put_along_axis(repeated, order[:, 1:], np.diff(np.take_along_axis(ids, order, -1)) == 0, -1)
    ids[repeated] = EMPTY_SLOT
    logp = np.where(ids >= 0, logp, -np.inf)
    tail_mass = np.where(present, tail_mass, 1)

    with np.errstate(over="ignore", invalid="ignore"):
        mass = np.exp(logp).sum(-1) + tail_mass.clip(min=0)
    if (is_off := ~(np.abs(mass - 1) <= MASS_TOLERANCE)).any():
        raise ValueError(
            f"the teacher's probabilities add up to {mass[is_off][0]:.4g} at position {is_off.argmax()}, "
            "not to 1; they must be log-probabilities, not logits"
        )
    padding = ((0, 0), (0, info.k - ids.shape[1]))
    return {
        "ids": np.pad(ids, padding, constant_values=EMPTY_SLOT).astype(np.int32),
        "logp": np.pad(logp, padding, constant_values=-np.inf),
        "tail_mass": tail_mass,
    }


def _float32(array: Any) -> NDArray[np.float32]:
    if hasattr(array, "detach"):  # NumPy cannot read torch's bfloat16
        array = array.detach().float()
    return np.asarray(array, np.float32)


def _check_range(name: str, ids: NDArray[Any], lowest: int, info: TeacherInfo) -> None:
    if (outside := (ids < lowest) | (ids >= info.vocab_size)).any():
        raise ValueError(
            f"{name} holds {ids[outside][0]} at position {outside.nonzero()[0][0]}, "
            f"outside the vocabulary of {info.vocab_size}"
        )
