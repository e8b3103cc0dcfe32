"""Conversations about scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998)."""

from typing import Any

import numpy as np

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ABOUT_AN_IMAGE = ("what is this ?", "describe the image .", "name this digit and describe it .")
_WITHOUT_ONE = "what follows {} ?"
_OTHER_WORDS = "an odd even prime number , <end>"

WORDS = (
    "<pad>",
    *NAMES,
    *sorted({*" ".join([*_ABOUT_AN_IMAGE, _WITHOUT_ONE, _OTHER_WORDS]).split()} - {"{}"}),
)
LENGTH = 14
_SPLITS = {"test": slice(300), "validation": slice(300, 500), "train": slice(500, None)}
_TEXT_ONLY = 100

Example = dict[str, Any]


def examples(split: str) -> list[Example]:
    """The same for every seed. Training also has some questions that come without an image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.argsort(np.random.PCG64(0).random_raw(len(digits.target)))[_SPLITS[split]]
    found = [
        _example(_ABOUT_AN_IMAGE[index % 3], digits.target[index], digits.images[index] / 8 - 0.5)
        for index in order
    ]
    if split == "train":
        found += [
            _example(_WITHOUT_ONE.format(NAMES[n % 9]), n % 9 + 1, None) for n in range(_TEXT_ONLY)
        ]
    return found


def stacked(rows: list[Example]) -> Example:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def names_only(batch: Example) -> Example:
    """Scores only the answer's first word, the digit's name, which sees nothing else of the answer."""
    return batch | {"mask": batch["mask"] & (batch["mask"].cumsum(axis=1) == 1)}


def shuffled(batch: Example, seed: int) -> Example:
    return batch | {"images": np.random.default_rng(seed).permutation(batch["images"])}


def _example(question: str, digit: int, image: Any) -> Example:
    kind = f"an {'odd' if digit % 2 else 'even'} {'prime' if digit in (2, 3, 5, 7) else 'number'}"
    prompt = question.split()
    answer = f"{NAMES[digit]} , {kind} <end>".split()
    tokens = np.zeros(LENGTH, np.int64)
    tokens[: len(prompt + answer)] = [WORDS.index(word) for word in prompt + answer]
    return {
        "tokens": tokens,
        "attention_mask": tokens != 0,
        "mask": (tokens != 0) & (np.arange(LENGTH) >= len(prompt)),
        "images": np.zeros((1, 8, 8), np.float32)
        if image is None
        else image[None].astype(np.float32),
        "image_mask": np.bool_(image is not None),
    }
