"""Tries two models that agree on the example on variations of it, and says what none of them reached.

Only outputs are compared. The user did not choose these inputs, so a false alarm is worse than a miss:
whatever may be invalid, or is explained by something other than a fault, is reported as untested.
"""

from typing import NamedTuple

from parity._core.runs import Run
from parity._exploring.lengths import explore_lengths
from parity._exploring.rows import explore_padding, explore_rows
from parity._exploring.scale import explore_scale
from parity._exploring.trials import Explorer, Failure
from parity._pairing.pair import Pair

__all__ = ["Exploration", "Failure", "explore"]


class Exploration(NamedTuple):
    """`largest` is the pair on the most tokens that agreed."""

    failure: Failure | None
    untested: list[str]
    largest: Pair


def explore(pair: Pair, runs: tuple[Run, Run]) -> Exploration:
    """Stops at the first failure. The order puts the simplest explanation first."""
    explorer = Explorer(pair, runs)
    if explorer.example.obstacle:
        explorer.untested.append(explorer.example.obstacle)
        failure = explore_scale(explorer)
    else:
        failure = _explore_shapes(explorer) or explore_scale(explorer)
    is_varied = explorer.largest is not explorer.example.arrays
    largest = explorer.varied(explorer.largest) if is_varied else pair
    return Exploration(failure, list(dict.fromkeys(explorer.untested)), largest)


def _explore_shapes(explorer: Explorer) -> Failure | None:
    """Padding is tried on several rows, and again on a longer one, where it shifts windows and chunks."""
    if failure := explore_rows(explorer) or explore_padding(explorer):
        return failure
    padded = explorer.largest
    if failure := explore_lengths(explorer):
        return failure
    return None if explorer.largest is padded else explore_padding(explorer)
