"""Checks of the bucket loss's arrays that need no values, so they raise under `jit` too."""

import math
from numbers import Real
from typing import Any

from twinspec.checks import check_array, check_integer
from twinspec.distill._records import MarkovBias, TeacherTopK


def check_records(
    head: object,
    teacher: object,
    markov: object,
    labels: object,
    temperature: Any,
    logit_scale: Any,
) -> None:
    """Raises unless each argument has the right type, and there is a teacher or labels."""
    if hasattr(head, "get_metadata"):
        raise TypeError("head is an nnx.Variable; pass its array, as `head[...]`")
    if callable(head):
        raise TypeError(f"head is a {type(head).__name__}; pass its [V, D] matrix")
    if teacher is not None:
        check_teacher_record(teacher, " or None")
    own = getattr(teacher, "temperature", None)
    numbers = [float(x) for x in (temperature, logit_scale) if isinstance(x, Real)]
    if own and len(numbers) == 2 and numbers[1] > 0:
        given = numbers[0], numbers[0] / numbers[1]  # a scale may stand in for a temperature
        if not any(math.isclose(own, x, rel_tol=1e-6) for x in given):
            raise ValueError(
                f"temperature is {temperature}, but the teacher is at {own}; pass that"
            )
    if markov is not None and not isinstance(markov, MarkovBias):
        raise TypeError(
            f"markov is a {type(markov).__name__}; pass MarkovBias(embed, proj, previous) or None"
        )
    if markov is not None:
        _check_required_fields("markov", markov)
    if teacher is None and labels is None:
        raise ValueError("teacher and labels are both None; pass at least one of them")


def check_teacher_record(teacher: object, alternative: str = "") -> None:
    if not isinstance(teacher, TeacherTopK):
        raise TypeError(
            f"teacher is a {type(teacher).__name__}; "
            f"pass TeacherTopK(ids, logp, tail_mass){alternative}"
        )
    _check_required_fields("teacher", teacher)


def check_reduction(reduction: str, normalizer: object) -> None:
    if reduction != "mean" and normalizer is not None:
        raise ValueError(
            f"normalizer is given, but reduction is {reduction!r}, which has no divisor"
        )


def check_top_k(logits: Any, k: int) -> None:
    check_array("logits", logits, "floating", (*logits.shape[:-1], "V"))
    check_integer("k", k, 1, logits.shape[-1])


def check_restriction(teacher: TeacherTopK[Any], kept_ids: Any) -> None:
    _check_teacher(teacher, tuple(teacher.ids.shape[:-1]))
    check_array("kept_ids", kept_ids, "integer", ("V_kept",))


def bad_kept_id(value: int) -> ValueError:
    problem = "which is negative" if value < 0 else "more than once"
    return ValueError(f"kept_ids holds {value}, {problem}; list each kept token's id once")


def check_shapes(
    *,
    hidden: Any,
    head: Any,
    teacher: TeacherTopK[Any] | None,
    markov: MarkovBias[Any] | None,
    labels: Any,
    mask: Any,
    weights: Any,
    bias: Any,
    normalizer: Any,
) -> None:
    """Raises at the first array whose dtype or shape does not fit `hidden` and `head`."""
    check_array("head", head, "floating", ("V", "D"))
    vocabulary, width = head.shape
    batch = tuple(hidden.shape[:-1])
    if tuple(hidden.shape[-1:]) == (vocabulary,) != (width,):
        raise ValueError(
            f"head has shape {list(head.shape)} and hidden has width {vocabulary}; head must be "
            "[V, D], so pass a Flax kernel as `kernel.T`"
        )
    check_array("hidden", hidden, "floating", (*batch, width), " to match head [V, D]")
    if teacher is not None:
        _check_teacher(teacher, batch)
    if markov is not None:
        check_array("markov.embed", markov.embed, "floating", ("V_prev", "R"))
        check_array("markov.proj", markov.proj, "floating", (vocabulary, markov.embed.shape[1]))
        check_array("markov.previous", markov.previous, "integer", batch)
    check_array("labels", labels, "integer", batch)
    check_array("mask", mask, "any", batch)
    check_array("bias", bias, "floating", (vocabulary,))
    check_array("normalizer", normalizer, "any", ())
    if weights is not None and not _broadcasts(tuple(weights.shape), batch):
        raise ValueError(
            f"weights has shape {list(weights.shape)}; it must broadcast to {list(batch)}"
        )


def _check_required_fields(name: str, record: Any) -> None:
    for field in record._fields:
        if field != "present" and getattr(record, field) is None:
            raise TypeError(f"{name}.{field} is None; pass an array")


def _check_teacher(teacher: TeacherTopK[Any], batch: tuple[int, ...]) -> None:
    check_array("teacher.ids", teacher.ids, "integer", (*batch, "K"))
    check_array("teacher.logp", teacher.logp, "floating", tuple(teacher.ids.shape))
    check_array("teacher.tail_mass", teacher.tail_mass, "floating", batch)
    check_array("teacher.present", teacher.present, "any", batch)


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    trailing = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, expected) for size, expected in trailing)
