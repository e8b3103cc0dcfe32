"""What the harness needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

from parity._core.side import Framework
from parity._models.taps import Tap

Call = Callable[..., Any] | None

# Whether a stock layer's weight has its input features before its outputs, as in Flax, or after
# them, as in torch; "transposed" for torch's transposed convolutions.
InputAxis = Literal["first", "last", "transposed"] | None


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
        concatenate: Its framework's.
        notes: Where the copy that is run differs from the caller's model.
        matches_torch: Leave out the guard of 1e-12 that Flax's weight normalisation alone has.
        shows_layers: A tap sees its submodules.
        replaces_dropout: Run `dropout_stand_in` for each dropout layer, and no other dropout.
    """

    framework: ClassVar[Framework]
    shows_layers: ClassVar[bool] = True

    arrays: dict[str, Any]
    aliases: dict[str, str]
    parameters: list[str]
    statistics: list[str]
    layers: dict[str, Any]
    signature: Call
    concatenate: Callable[[list[Any]], Any]

    def __init__(self, call: Call, train: bool | None) -> None:
        """With `train=None`, each layer stays in the mode that it is in."""
        self._call, self.train = call, train
        self.frozen: list[str] = []
        self.derived: set[str] = set()
        self.notes: list[str] = []
        self.replaces_dropout = self.matches_torch = False

    @abstractmethod
    def run(
        self, arrays: Mapping[str, Any], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The output with `arrays` in place of its own, and the buffers among them after the call."""

    @abstractmethod
    def dropout_rates(self) -> dict[str, float]:
        """By layer: those of the dropout layers, and of stock layers that have dropout inside."""

    @abstractmethod
    def assign(self, arrays: Mapping[str, Any]) -> Any:
        """The caller's model with these values, in its own dtypes. One that can be changed, is."""

    @abstractmethod
    def converted(self, result: Any) -> dict[str, Any]:
        """The arrays, by name, in what a converter has made for this model."""

    def hold(self, arrays: Mapping[str, Any]) -> None:
        """Take these for the model's values, in this copy alone."""
        self.arrays = self.arrays | dict(arrays)

    def parameter_trees(self) -> list[Any]:
        """The pytrees in which people hand its parameters to optax."""
        return []

    def input_axis(self, name: str) -> InputAxis:
        return None

    def gates(self, name: str) -> int:
        """How many gates a stock recurrent layer keeps in the array; else 0."""
        return 0

    def added_biases(self) -> dict[str, tuple[str, int]]:
        """For each bias of a recurrent layer: a second one, and how many rows of it are only added."""
        return {}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        saved, self.train, self.replaces_dropout = (self.train, self.replaces_dropout), False, False
        try:
            yield
        finally:
            self.train, self.replaces_dropout = saved


def dropout_stand_in(x: Any, rate: float, *, shares_mask: bool) -> Any:
    """Deterministic, in any framework and layout, and yet it shows the rate, kind and position."""
    return x * (1 - rate / (2 + shares_mask + x * x))
