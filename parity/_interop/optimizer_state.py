"""What moving an optimizer's state needs from it, in either framework."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from parity._core.arrays import Array

COVERED = "SGD with or without momentum, Adam, AdamW and slab AdamW can be moved"


class Position(NamedTuple):
    """How far a run has come.

    Attributes:
        steps: For schedules. None if the optimizer does not count them, as torch's SGD does not.
        counts: By parameter, the updates in its moments, for Adam's bias correction.
    """

    steps: int | None
    counts: Mapping[str, int]

    def later(self, steps: int) -> "Position":
        counts = {name: count + steps for name, count in self.counts.items()}
        return Position(None if self.steps is None else self.steps + steps, counts)


class Probe(NamedTuple):
    """The value of every element of a parameter, of its gradient, and of its moments."""

    weight: float
    gradient: float
    first_moment: float
    second_moment: float


Trial = tuple[Position, Mapping[str, Probe]]


class OptimizerState(Protocol):
    """Parameters go by the model's names. Only `write` changes the caller's optimizer.

    Attributes:
        moments: For each parameter that is stepped: Adam's two, SGD's momentum, or none. A moment
            that has not been made yet is None.
        tolerance: The relative error that the precision of its settings explains.
        foresight: How many steps ahead its learning rate can be told at little cost.
    """

    name: str
    position: Position
    moments: dict[str, list[Any]]
    tolerance: float
    foresight: float
    is_scheduled: bool

    def frozen(self, position: Position) -> set[str]:
        """The parameters that would get no gradient there."""

    def next_steps(self, trials: Sequence[Trial]) -> list[dict[str, list[float]]]:
        """For each, in float64: every stepped parameter's update, and then its new moments."""

    def write(self, position: Position, moments: Mapping[str, Sequence[Array]]) -> Any:
        """Returns the optimizer, in the form in which it came. A parameter may have no moments yet."""
