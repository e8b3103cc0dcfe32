"""The starting weights of a byte-level transformer, under the same names for both backends."""

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]

HEADS = 4
VOCABULARY = 256


def initial_weights(slabs: int, width: int, length: int, rng: np.random.Generator) -> Weights:
    matrices = {"attn.qkv": (1, 3), "attn.out": (1, 1), "mlp.up": (1, 4), "mlp.down": (4, 1)}
    weights = {
        "embed.tokens": rng.normal(0, 0.1, (VOCABULARY, width)),
        "embed.positions": rng.normal(0, 0.1, (length, width)),
        "norm.scale": np.ones(width),
        "head.kernel": rng.normal(0, width**-0.5, (width, VOCABULARY)),
    }
    for slab in range(slabs):
        for name, (rows, columns) in matrices.items():
            shape = rows * width, columns * width
            weights[f"slabs.{slab}.{name}.kernel"] = rng.normal(0, 0.5 * shape[0] ** -0.5, shape)
        weights |= {f"slabs.{slab}.norm{index}.scale": np.ones(width) for index in (1, 2)}
    return {name: array.astype(np.float32) for name, array in weights.items()}
