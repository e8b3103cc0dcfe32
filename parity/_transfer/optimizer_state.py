"""The interface through which an optimizer's state is read and written, in either framework."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from parity._core.arrays import Array

SUPPORTED = "SGD with or without momentum, Adam, AdamW and slab AdamW can be moved"


class Position(NamedTuple):
    """The step counts of a training run.

    Attributes:
        steps: The step of the schedule, or None if the optimizer keeps no count, as in torch's SGD.
        counts: For each parameter, the number of updates in its moments, for Adam's bias
            correction.
    """

    steps: int | None
    counts: Mapping[str, int]

    def later(self, steps: int) -> "Position":
        counts = {name: count + steps for name, count in self.counts.items()}
        return Position(None if self.steps is None else self.steps + steps, counts)


class Probe(NamedTuple):
    """A synthetic state, in which every element of a parameter has the same four values."""

    weight: float
    gradient: float
    first_moment: float
    second_moment: float


Trial = tuple[Position, Mapping[str, Probe]]


class OptimizerState(Protocol):
    """An optimizer's state, keyed by the model's parameter names. Only `write` changes it.

    Attributes:
        moments: For each optimized parameter, Adam's two moments, SGD's momentum, or an empty list.
            A moment that is not initialized yet is None.
        tolerance: The relative error that the precision of its hyperparameters explains.
        is_endless: Whether its schedule has a value at any step.
        is_predictable: False if it is unknown how often its scheduler will be stepped.
        longest_setting: The largest number of steps that its scheduler's settings name, or 0.
        lacks_scheduler: Whether it is a torch optimizer that was passed without a scheduler.
    """

    name: str
    position: Position
    moments: dict[str, list[Any]]
    tolerance: float
    is_endless: bool
    is_predictable: bool
    longest_setting: int
    lacks_scheduler: bool

    def curve(self, position: Position, steps: int, *, stops_at_end: bool) -> Array:
        """Return a multiple of the learning rate at `position`, and at up to `steps` steps after it."""

    def frozen(self, position: Position) -> set[str]:
        """Return the parameters that would get no gradient at `position`."""

    def next_steps(self, trials: Sequence[Trial]) -> list[dict[str, list[float]]]:
        """For each trial, by rising position, return every parameter's update and new moments."""

    def write(self, position: Position, moments: Mapping[str, Sequence[Array]]) -> Any:
        """Set the state, and return the optimizer in its original form. Moments may be absent."""


def scheduler_advice(*states: OptimizerState) -> str:
    """Return a sentence to append to a message, if a scheduler may have been left out."""
    if any(state.lacks_scheduler for state in states):
        return ". Under a schedule, pass a torch optimizer as (optimizer, scheduler)"
    return ""
