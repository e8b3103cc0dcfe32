"""Pairs of scikit-learn's digits, overlaid as in Sener and Koltun (2018), and the initial weights.

The digits are Alpaydin and Kaynak's, from the UCI repository. Both sides get the same NumPy arrays.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.datasets import load_digits

SIDE, SHIFT = 11, 3  # the second digit lies this far to the right of the first, and below it
TRUNK = (SIDE * SIDE, 256, 256, 256)
HEADS = {"left": 10, "right": 10, "reconstruction": SIDE * SIDE}
BATCH, LEARNING_RATE = 128, 2e-3
_SPLITS = {"train": slice(0, 1197), "validation": slice(1197, 1497), "test": slice(1497, None)}

Weights = dict[str, Any]  # a list of (matrix, bias) for the trunk, and one such pair for each head


class Pairs(NamedTuple):
    pixels: Float[np.ndarray, "*n pixels"]
    left: Int[np.ndarray, "*n"]
    right: Int[np.ndarray, "*n"]


class Method(NamedTuple):
    tasks: tuple[str, ...] = tuple(HEADS)
    weighting: str = "fixed"
    combiner: str = "sum"
    at_features: bool = False


def draw_pairs(rng: np.random.Generator, split: str, shape: tuple[int, ...]) -> Pairs:
    """No image is in two splits. They follow the data set's order, which goes by writer."""
    digits = load_digits()
    images = (digits.images[_SPLITS[split]] / 16).astype(np.float32)
    left, right = rng.integers(len(images), size=(2, *shape))
    canvas = np.zeros((*shape, SIDE, SIDE), np.float32)
    canvas[..., :-SHIFT, :-SHIFT] = images[left]
    canvas[..., SHIFT:, SHIFT:] = np.maximum(canvas[..., SHIFT:, SHIFT:], images[right])
    labels = digits.target[_SPLITS[split]]
    return Pairs(canvas.reshape(*shape, -1), labels[left], labels[right])


def initial_weights(rng: np.random.Generator) -> Weights:
    """He's normal weights, and zero biases."""

    def layer(inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        matrix = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        return matrix.astype(np.float32), np.zeros(outputs, np.float32)

    trunk = [layer(*shape) for shape in itertools.pairwise(TRUNK)]
    return {"trunk": trunk} | {name: layer(TRUNK[-1], size) for name, size in HEADS.items()}


def evaluate(weights: Weights, pairs: Pairs, tasks: tuple[str, ...]) -> dict[str, float]:
    """Each digit's accuracy, and the reconstruction's mean squared error."""
    hidden = pairs.pixels
    for matrix, bias in weights["trunk"]:
        hidden = np.maximum(hidden @ matrix + bias, 0)
    left, right, pixels = (hidden @ weights[name][0] + weights[name][1] for name in HEADS)
    scores = {
        "left": np.mean(left.argmax(1) == pairs.left),
        "right": np.mean(right.argmax(1) == pairs.right),
        "reconstruction": np.mean((pixels - pairs.pixels) ** 2),
    }
    return {name: float(scores[name]) for name in tasks}
