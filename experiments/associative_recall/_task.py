"""Multi-query associative recall (Arora et al., 2023), with noise between the pairs and the queries."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

KEYS, VALUES, NOISE = 128, 64, 32
VOCABULARY = KEYS + VALUES + NOISE


class Batch(NamedTuple):
    """The last `pairs` tokens are the queries."""

    tokens: Int[np.ndarray, "B T"]
    answers: Int[np.ndarray, "B pairs"]


def draw_batch(rng: np.random.Generator, rows: int, pairs: int, gap: int, slack: int = 0) -> Batch:
    """Each row is `key value` pairs, `gap` noise tokens, and the keys again in another order.

    There are `slack` more noise tokens. A random number of them precede the pairs, and the rest widen
    the gap.
    """
    keys = rng.permuted(np.tile(np.arange(KEYS), (rows, 1)), axis=1)[:, :pairs]
    values = rng.integers(VALUES, size=keys.shape)
    order = rng.random(keys.shape).argsort(axis=1)
    tokens = KEYS + VALUES + rng.integers(NOISE, size=(rows, 3 * pairs + gap + slack))
    positions = rng.integers(slack + 1, size=(rows, 1)) + 2 * np.arange(pairs)
    np.put_along_axis(tokens, positions, keys, axis=1)
    np.put_along_axis(tokens, positions + 1, KEYS + values, axis=1)
    tokens[:, -pairs:] = np.take_along_axis(keys, order, axis=1)
    return Batch(tokens, np.take_along_axis(values, order, axis=1))
