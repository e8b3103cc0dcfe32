"""Tokenized examples, and batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_impl._masks import as_mask
from twinspec.distill import NO_LABEL


@dataclass(frozen=True)
class Example:
    """One row, without padding.

    Attributes:
        labels: `input_ids`, with -100 wherever a token is not part of an answer.
        source_ids: The text that is written to the row's memory.
        extras: A processor's other outputs for a batch of this row alone, such as `pixel_values`.
    """

    input_ids: Sequence[int]
    labels: Sequence[int]
    source_ids: Sequence[int] = ()
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.input_ids):
            raise ValueError(
                f"there are {len(self.labels)} labels for {len(self.input_ids)} input_ids"
            )

    @classmethod
    def answering(
        cls, question: Sequence[int], answer: Sequence[int], source: Sequence[int] = ()
    ) -> "Example":
        return cls([*question, *answer], [NO_LABEL] * len(question) + [*answer], source)


def collate_examples(examples: Sequence[Example | Mapping[str, Any]]) -> dict[str, Tensor]:
    """A batch for `MemoryModel`, padded on the right: the Trainer's `data_collator`.

    A dictionary holds an `Example`'s fields, with any masks and extras beside them.
    """
    given = list(map(_as_example, examples))
    batch = {}
    for name, mask in (
        ("input_ids", "attention_mask"),
        ("labels", None),
        ("source_ids", "source_mask"),
    ):
        rows = [torch.as_tensor(getattr(x, name), dtype=torch.long)[None] for x in given]
        batch[name] = _joined(rows, 0 if mask else NO_LABEL)
        if mask:
            batch[mask] = _joined([torch.ones_like(row) for row in rows])
    for name in dict.fromkeys(name for x in given for name in x.extras):
        batch[name] = _joined([x.extras[name] for x in given if name in x.extras])
    return batch


def _as_example(given: Any) -> Example:
    if isinstance(given, Example):
        return given
    if not (isinstance(given, Mapping) and {"input_ids", "labels"} <= given.keys()):
        raise TypeError(
            f"an example is a {type(given).__name__}; pass an Example, or a dict of input_ids and labels"
        )

    def unpadded(name: str, mask: str) -> list[int]:
        values = torch.as_tensor(given.get(name, ()), dtype=torch.long)
        return (
            values[as_mask(mask, torch.as_tensor(given[mask]))] if mask in given else values
        ).tolist()

    masks = {"input_ids": "attention_mask", "labels": "attention_mask", "source_ids": "source_mask"}
    extras = {
        name: torch.as_tensor(x)[None]
        for name, x in given.items()
        if name.startswith(("pixel_", "image_"))
    }
    ids, labels, source = (unpadded(*pair) for pair in masks.items())
    return Example(ids, labels, source, extras)


def _joined(parts: list[Tensor], padding: int = 0) -> Tensor:
    """Along the first axis, with every other one padded to the longest."""
    sizes = list(zip(*(part.shape for part in parts), strict=True))
    whole = parts[0].new_full((sum(sizes[0]), *map(max, sizes[1:])), padding)
    for place, part in zip(whole.split(sizes[0]), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole
