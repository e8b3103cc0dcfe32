"""One row of the experiment."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import torch

import parity

# "right": the two should agree. "real": they differ as published. "planted": a fault was injected.
# "unreached": so was one that the example does not show.
Truth = Literal["right", "real", "planted", "unreached"]
Line = tuple[str, int]

_MAX_UNTESTED = 3


class Case(NamedTuple):
    """One comparison and its expected result.

    For a real difference, `reason` gives the cause in the two sources, and for a planted fault why
    it cannot be told from a weight in another form. For a fault that was injected into the source, `run`
    also returns its line.
    """

    subject: str
    variant: str
    truth: Truth
    run: Callable[[], parity.Report | tuple[parity.Report, Line]]
    reason: str = ""
    held_out: bool = False

    def is_expected(self, report: parity.Report) -> bool:
        if self.truth == "right":
            is_brief = len(report.untested) <= _MAX_UNTESTED
            return report.verdict in ("agree", "precision") and report.origin is None and is_brief
        return report.verdict == (
            "inconclusive" if self.truth == "planted" and self.reason else "differ"
        )


def scale_weights(model: torch.nn.Module, scale: float | None) -> None:
    """Draw every weight with this deviation, which saturates each softmax."""
    for parameter in model.parameters() if scale else ():
        parameter.data.normal_(0, scale or 0)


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
