"""The seeded inputs that both sides are timed on."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int


class Sizes(NamedTuple):
    positions: int
    width: int
    vocabulary: int
    rank: int
    k: int


FULL = Sizes(positions=1280, width=768, vocabulary=50257, rank=256, k=20)
LARGE = Sizes(positions=8192, width=4096, vocabulary=128256, rank=256, k=20)
QUICK = Sizes(positions=80, width=32, vocabulary=2000, rank=8, k=20)


class Batch(NamedTuple):
    """Everything that has one row for each position."""

    hidden: Float[Any, "N D"]
    ids: Int[Any, "N K"]
    logp: Float[Any, "N K"]
    tail_mass: Float[Any, "N"]
    previous: Int[Any, "N"]
    labels: Int[Any, "N"]
    mask: Bool[Any, "N"]


class Weights(NamedTuple):
    head: Float[Any, "V D"]
    embed: Float[Any, "V R"]
    proj: Float[Any, "V R"]


def make_weights(sizes: Sizes, rng: np.random.Generator) -> Weights:
    shapes = [(sizes.vocabulary, columns) for columns in (sizes.width, sizes.rank, sizes.rank)]
    return Weights(*(0.05 * rng.standard_normal(shape, dtype=np.float32) for shape in shapes))


def make_batches(sizes: Sizes, rng: np.random.Generator) -> dict[str, Batch]:
    """The plain batch, the same with a random half masked, and one ten times as long."""
    plain = _make_batch(sizes, rng)
    return {
        "bucket": plain,
        "half masked": plain._replace(mask=rng.permutation(sizes.positions) % 2 == 0),
        "ten times": _make_batch(sizes._replace(positions=10 * sizes.positions), rng),
    }


def _make_batch(sizes: Sizes, rng: np.random.Generator) -> Batch:
    count, vocabulary = sizes.positions, sizes.vocabulary
    mass = rng.dirichlet(np.ones(sizes.k + 1), count).astype(np.float32)
    return Batch(
        hidden=rng.standard_normal((count, sizes.width), dtype=np.float32),
        ids=np.stack([rng.choice(vocabulary, sizes.k, replace=False) for _ in range(count)]),
        logp=np.log(mass[:, :-1]),
        tail_mass=mass[:, -1],
        previous=rng.integers(vocabulary, size=count),
        labels=rng.integers(vocabulary, size=count),
        mask=np.ones(count, bool),
    )
