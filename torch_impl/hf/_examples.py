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
    """One tokenized example without padding, with the source text that its answer depends on.

    Attributes:
        input_ids: The tokens of the prompt and the answers.
        labels: A copy of `input_ids`, with -100 for every token that is not part of an answer.
        source_ids: The tokens that are written to this example's memory.
        extras: A processor's other outputs, such as `pixel_values`, with the batch axis that they
            have in a batch of this example alone.

    Raises:
        ValueError: If `labels` and `input_ids` differ in length.

    Examples:
        >>> from torch_impl.hf import Example
        >>> Example.answering([7, 1], [27], source=[7, 1, 27, 2])
        Example(input_ids=[7, 1, 27], labels=[-100, -100, 27], source_ids=[7, 1, 27, 2], extras={})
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
        """Build an example from a question and its answer.

        Args:
            question: The tokens of the prompt.
            answer: The tokens to predict.
            source: The tokens to write to the memory.

        Returns:
            The question followed by the answer, with labels on the answer alone.
        """
        return cls([*question, *answer], [NO_LABEL] * len(question) + [*answer], source)


def collate_examples(examples: Sequence[Example | Mapping[str, Any]]) -> dict[str, Tensor]:
    """Pad examples on the right into a batch for `MemoryModel`. Use it as the Trainer's collator.

    Args:
        examples: `Example`s, or dictionaries with `input_ids`, `labels` and optionally `source_ids`.
            A dictionary may be padded already, if it has `attention_mask` or `source_mask`. Its
            entries whose names start with `pixel_` or `image_` are extras, without a batch axis.

    Returns:
        `input_ids`, `attention_mask` and `labels` of shape `[B, T]`, `source_ids` and `source_mask`
        of shape `[B, S]`, and each extra, concatenated over the examples that have it. Labels are
        padded with -100, and everything else with 0.

    Examples:
        >>> from torch_impl.hf import Example, collate_examples
        >>> examples = [Example.answering([7, 1], [27], [5]), Example.answering([8], [28], [5, 6])]
        >>> batch = collate_examples(examples)
        >>> batch["labels"].tolist(), batch["source_mask"].tolist()
        ([[-100, -100, 27], [-100, 28, -100]], [[1, 0], [1, 1]])
    """
    converted = list(map(as_example, examples))
    batch = {}
    for name, mask in (
        ("input_ids", "attention_mask"),
        ("labels", None),
        ("source_ids", "source_mask"),
    ):
        rows = [torch.as_tensor(getattr(x, name), dtype=torch.long)[None] for x in converted]
        batch[name] = _pad_and_concatenate(rows, 0 if mask else NO_LABEL)
        if mask:
            batch[mask] = _pad_and_concatenate([torch.ones_like(row) for row in rows])
    for name in dict.fromkeys(name for x in converted for name in x.extras):
        batch[name] = _pad_and_concatenate([x.extras[name] for x in converted if name in x.extras])
    return batch


def as_example(example: Any) -> Example:
    """Converts a dictionary to an `Example`, and removes its padding."""
    if isinstance(example, Example):
        return example
    if not (isinstance(example, Mapping) and {"input_ids", "labels"} <= example.keys()):
        raise TypeError(
            f"an example is a {type(example).__name__}; pass an Example, or a dict of input_ids and labels"
        )

    def unpadded(name: str, mask: str) -> list[int]:
        values = torch.as_tensor(example.get(name, ()), dtype=torch.long)
        return (
            values[as_mask(mask, torch.as_tensor(example[mask]))] if mask in example else values
        ).tolist()

    masks = {"input_ids": "attention_mask", "labels": "attention_mask", "source_ids": "source_mask"}
    extras = {
        name: torch.as_tensor(x)[None]
        for name, x in example.items()
        if name.startswith(("pixel_", "image_"))
    }
    ids, labels, source = (unpadded(*pair) for pair in masks.items())
    return Example(ids, labels, source, extras)


def _pad_and_concatenate(parts: list[Tensor], padding: int = 0) -> Tensor:
    """Concatenates along the first axis, after padding each other axis to its longest."""
    sizes = list(zip(*(part.shape for part in parts), strict=True))
    result = parts[0].new_full((sum(sizes[0]), *map(max, sizes[1:])), padding)
    for target, part in zip(result.split(sizes[0]), parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return result
