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
    # Padding is tried on several rows, and again on the long row, where it shifts windows and chunks.
    stages = [explore_rows, explore_padding, explore_lengths, explore_padding]
    if explorer.example.obstacle:
        explorer.untested, stages = [explorer.example.obstacle], []
    failure = next(filter(None, (stage(explorer) for stage in [*stages, explore_scale])), None)
    is_varied = explorer.largest is not explorer.example.arrays
    largest = explorer.varied(explorer.largest) if is_varied else pair
    return Exploration(failure, list(dict.fromkeys(explorer.untested)), largest)
