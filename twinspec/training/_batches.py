"""What a batch holds, and the forms in which a step's micro-batches may come."""

from collections.abc import Iterable, Mapping
from typing import Any

from twinspec.checks import check_array
from twinspec.distill import NO_LABEL
from twinspec.training._checks import check_tokens

TEACHER_KEYS = ("teacher_ids", "teacher_logp", "teacher_tail_mass", "teacher_present")


def check_batch(batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch is a dictionary with 'tokens', not a {type(batch).__name__}")
    if "tokens" not in batch:
        raise ValueError(f"the batch has no 'tokens'; its keys are {sorted(map(str, batch))}")
    tokens, images = batch["tokens"], batch.get("images")
    check_tokens(tokens, batch.get("mask"))
    check_array("attention_mask", batch.get("attention_mask"), "any", tuple(tokens.shape))
    if images is not None:
        frames = ("frames",) if getattr(images, "ndim", 0) > 4 else ()
        check_array("images", images, "floating", (len(tokens), *frames, "C", "H", "W"), empty=True)
        check_array("image_mask", batch.get("image_mask"), "any", tuple(images.shape[:-3]))
    given = [key for key in TEACHER_KEYS if batch.get(key) is not None]
    if given and (absent := [key for key in TEACHER_KEYS[:3] if key not in given]):
        raise ValueError(f"the batch has {given[0]!r} but no {absent[0]!r}")
    _refuse_other_names(batch)


def _refuse_other_names(batch: Mapping[str, Any]) -> None:
    """A subclass may read such a key itself. It then passes ours too, if only as None."""
    for key in "pixel_values", "image", "frames":
        if batch.get(key) is not None and "images" not in batch:
            raise ValueError(
                f"the batch's {key!r} would not be read; call it 'images', or add 'images': None"
            )
    if "mask" not in batch and getattr(batch.get("labels"), "shape", None) == batch["tokens"].shape:
        raise ValueError(
            "the batch's 'labels' would not be read, and every token would be predicted; "
            f"add 'mask': labels != {NO_LABEL}, or 'mask': None"
        )


def collect_batches(batches: Any) -> Any:
    """Read an iterable of batches, such as a loader, into a list. Anything else is left as it is."""
    is_loader = isinstance(batches, Iterable) and not isinstance(batches, Mapping)
    return list(batches) if is_loader else batches


def micro_batches(batches: Any) -> list[Mapping[str, Any]]:
    """One batch, or several, as a list."""
    found = list(batches) if isinstance(batches, list | tuple) else [batches]
    if not found:
        raise ValueError("batches is empty; pass a batch, or a list of a step's micro-batches")
    for batch in found:
        check_batch(batch)
    return found
