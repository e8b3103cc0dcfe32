"""What the harness needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from parity._core.side import Framework
from parity._models.taps import Tap

Call = Callable[..., Any] | None


class Model(ABC):
    """A model as a function of its arrays, by dotted name. The caller's own is never changed.

    Attributes:
        arrays: Every array that the model holds, once each, random state aside.
        aliases: From every name of an array to its first.
        parameters: The names of the parameters among them.
        statistics: Those of the running statistics.
        frozen: Those of the parameters that are marked as not trained.
        derived: Those of the buffers that the model works out for itself, and no checkpoint holds.
        layers: The submodules. Those of a linen module are known once it has run.
        signature: A function with the parameters of the call.
        notes: Where the copy that is run differs from the caller's model.
        replaces_dropout: Run `dropout_stand_in` for each dropout layer, and no other dropout.
    """

    framework: ClassVar[Framework]

    arrays: dict[str, Any]
    aliases: dict[str, str]
    parameters: list[str]
    statistics: list[str]
    layers: dict[str, Any]
    signature: Call

    def __init__(self, call: Call, train: bool | None) -> None:
        """With `train=None`, each layer stays in the mode that it is in."""
        self._call, self.train = call, train
        self.frozen: list[str] = []
        self.derived: set[str] = set()
        self.notes: list[str] = []
        self.replaces_dropout = False

    @abstractmethod
    def run(
        self, arrays: Mapping[str, Any], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The output with `arrays` in place of its own, and the buffers among them after the call."""

    @abstractmethod
    def dropout_rates(self) -> dict[str, float]:
        """By layer: those of the dropout layers, and of stock layers that have dropout inside."""


def dropout_stand_in(x: Any, rate: float, *, shares_mask: bool) -> Any:
    """Deterministic, in any framework and layout, and yet it shows the rate, kind and position."""
    return x * (1 - rate / (2 + shares_mask + x * x))
