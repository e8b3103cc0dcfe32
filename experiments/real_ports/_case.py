"""One row of the experiment."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

import parity

# Right: the two are meant to agree. Real: they differ as published. Planted: they were made to.
Truth = Literal["right", "real", "planted"]
Line = tuple[str, int]


class Case(NamedTuple):
    """`reason` says, for a real difference, what the two sources show.

    For a fault that was planted in the source, `run` also returns its line.
    """

    subject: str
    variant: str
    truth: Truth
    run: Callable[[], parity.Report | tuple[parity.Report, Line]]
    reason: str = ""
    held_out: bool = False

    def is_borne_out_by(self, report: parity.Report) -> bool:
        if self.truth == "right":
            return report.verdict in ("agree", "precision") and report.origin is None
        return report.verdict == "differ"


def without_names(apply: Callable[..., Any], params: Any, seed: int) -> tuple[Any, list[Any]]:
    """The same port, as a function of a shuffled list of arrays."""
    leaves, structure = jax.tree.flatten(params)
    places = [index for index, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
    order = np.random.default_rng(seed).permutation(places).tolist()

    def unnamed(arrays: list[Any], *args: Any) -> Any:
        given = dict(zip(order, arrays, strict=True))
        return apply(
            jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]), *args
        )

    return unnamed, [leaves[index] for index in order]
