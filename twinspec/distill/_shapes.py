"""Checks of the bucket loss's arrays that need no values, so they raise under `jit` too."""

from typing import Any

from twinspec.distill._records import MarkovBias, TeacherTopK

_KINDS = {"floating": ("float", "bfloat"), "integer": ("int", "uint"), "any": ("",)}


def check_records(head: object, teacher: object, markov: object, labels: object) -> None:
    """Raise unless the teacher and the bias are our records, and there is something to learn."""
    if callable(head):
        raise TypeError(f"head is a {type(head).__name__}; pass its [V, D] matrix")
    if teacher is not None and not isinstance(teacher, TeacherTopK):
        raise TypeError(
            f"teacher is a {type(teacher).__name__}; pass TeacherTopK(ids, logp, tail_mass) or None"
        )
    if markov is not None and not isinstance(markov, MarkovBias):
        raise TypeError(
            f"markov is a {type(markov).__name__}; pass MarkovBias(embed, proj, previous) or None"
        )
    for name, record in (("teacher", teacher), ("markov", markov)):
        for field in record._fields if record is not None else ():
            if field != "present" and getattr(record, field) is None:
                raise TypeError(f"{name}.{field} is None; pass an array")
    if teacher is None and labels is None:
        raise ValueError("teacher and labels are both None; pass at least one of them")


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
    """Raise at the first array whose dtype or shape does not fit `hidden` and `head`."""
    _expect("head", head, "floating", ("V", "D"))
    vocabulary, width = head.shape
    batch = tuple(hidden.shape[:-1])
    _expect("hidden", hidden, "floating", (*batch, width), " to match head [V, D]")
    if teacher is not None:
        _expect("teacher.ids", teacher.ids, "integer", (*batch, "K"))
        _expect("teacher.logp", teacher.logp, "floating", tuple(teacher.ids.shape))
        _expect("teacher.tail_mass", teacher.tail_mass, "floating", batch)
        _expect("teacher.present", teacher.present, "any", batch)
    if markov is not None:
        _expect("markov.embed", markov.embed, "floating", ("V_prev", "R"))
        _expect("markov.proj", markov.proj, "floating", (vocabulary, markov.embed.shape[1]))
        _expect("markov.previous", markov.previous, "integer", batch)
    _expect("labels", labels, "integer", batch)
    _expect("mask", mask, "any", batch)
    _expect("bias", bias, "floating", (vocabulary,))
    _expect("normalizer", normalizer, "any", ())
    if weights is not None and not _broadcasts(tuple(weights.shape), batch):
        raise ValueError(
            f"weights has shape {_show(weights.shape)}; it must broadcast to {_show(batch)}"
        )


def _expect(
    name: str, array: Any, kind: str, shape: tuple[int | str, ...], reason: str = ""
) -> None:
    """Check an optional array. A string in `shape` stands for any size above 0."""
    if array is None:
        return
    dtype = str(array.dtype).removeprefix("torch.")
    if not dtype.startswith(_KINDS[kind]):
        raise TypeError(f"{name} has dtype {dtype}; it must be {kind}")
    fits = len(array.shape) == len(shape) and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    )
    if not fits:
        raise ValueError(f"{name} has shape {_show(array.shape)}; expected {_show(shape)}{reason}")


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    trailing = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in trailing)


def _show(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
