"""One row of the experiment."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

import parity

# "right": the two should agree. "real": they differ as published. "planted": a fault was injected.
Truth = Literal["right", "real", "planted"]
Line = tuple[str, int]


class Case(NamedTuple):
    """One comparison and its expected result.

    For a real difference, `reason` gives the cause in the two sources. For a fault that was
    injected into the source, `run` also returns its line.
    """

    subject: str
    variant: str
    truth: Truth
    run: Callable[[], parity.Report | tuple[parity.Report, Line]]
    reason: str = ""
    held_out: bool = False

    def is_expected(self, report: parity.Report) -> bool:
        if self.truth == "right":
            return report.verdict in ("agree", "precision") and report.origin is None
        return report.verdict == "differ"


def without_names(apply: Callable[..., Any], params: Any, seed: int) -> tuple[Any, list[Any]]:
    """Return the same port as a function of a shuffled list of arrays, and that list."""
    leaves, structure = jax.tree.flatten(params)
    indices = [index for index, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
    order = np.random.default_rng(seed).permutation(indices).tolist()

    def unnamed(arrays: list[Any], *args: Any) -> Any:
        given = dict(zip(order, arrays, strict=True))
        return apply(
            jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]), *args
        )

    return unnamed, [leaves[index] for index in order]
