"""The interface that the harness needs from a model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np

from parity._backends import make_side
from parity._core.arrays import Array, is_array, to_numpy
from parity._core.inputs import argument_names
from parity._core.pytrees import NamedChildren
from parity._core.side import Framework, Side
from parity._models.interceptors import Interceptor

Call = Callable[..., Any] | None

# Whether a built-in layer's weight has its input features before its outputs, as in Flax, or after
# them, as in torch; "transposed" for torch's transposed convolutions.
InputAxis = Literal["first", "last", "transposed"] | None


class Model(ABC):
    """A model as a function of its arrays, by dotted name. Only `assign` changes the caller's model.

    Attributes:
        arrays: Every array that the model holds, once each, except for random state.
        aliases: Maps every name of an array to its first name.
        parameters: The names of the parameters.
        statistics: The names of the running statistics.
        frozen: The names of the parameters that are marked as not trainable.
        non_persistent: The names of the buffers that the model computes itself, and checkpoints omit.
        layers: The submodules. Those of a linen module are known once it has run.
        device: The device on which a torch model gets its inputs.
        signature: A function with the same parameters as the model's call.
        concatenate: The framework's function for concatenating arrays.
        notes: How the copy that is run differs from the caller's model.
        matches_torch: Whether to drop the epsilon of 1e-12 that only Flax's weight norm has.
        exposes_layers: Whether the calls of its submodules can be intercepted.
        marks_buffers: Whether it tells its parameters from its other floating arrays.
        replaces_dropout: Whether to run `deterministic_dropout` for each dropout layer, and no other dropout.
    """

    framework: ClassVar[Framework]
    exposes_layers: ClassVar[bool] = True
    marks_buffers: ClassVar[bool] = True

    device = "cpu"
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
        self.non_persistent: set[str] = set()
        self.notes: list[str] = []
        self.replaces_dropout = self.matches_torch = False

    def side(self, fn: Callable[..., Any]) -> Side:
        """Wrap a function that runs this model."""
        return make_side(fn, self.framework, device=self.device)

    @abstractmethod
    def run(
        self,
        arrays: Mapping[str, Any],
        args: tuple[Any, ...],
        interceptor: Interceptor | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Run with `arrays` in place of the model's own. Returns the output and the updated buffers."""

    @abstractmethod
    def dropout_rates(self) -> dict[str, float]:
        """The rate of each dropout layer, and of each built-in layer that contains dropout."""

    @abstractmethod
    def assign(self, arrays: Mapping[str, Any]) -> Any:
        """The caller's model with these values, in its own dtypes. A mutable one is changed in place."""

    @abstractmethod
    def converted(self, result: Any) -> dict[str, Any]:
        """The arrays, by name, in a converter's result for this model."""

    @abstractmethod
    def copy_with(self, arrays: Mapping[str, Any]) -> Any:
        """A new model of the caller's kind, to be trained, that holds these very arrays."""

    def held_by(self, model: Any) -> dict[str, Any]:
        """The arrays of a model of the caller's kind, by name."""
        return self.converted(model)

    def training(self) -> AbstractContextManager[Any]:
        """The scope in which a result of `copy_with` is run."""
        return nullcontext()

    def with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        """The same model with other values in these arrays."""
        model = copy.copy(self)
        model.arrays = self.arrays | dict(arrays)
        return model

    @property
    def buffers(self) -> list[str]:
        parameters = set(self.parameters)
        return [name for name in self.arrays if name not in parameters]

    def values(self, name: str) -> Array:
        """An array in NumPy, or zeros if the model is abstract, as from `nnx.eval_shape`."""
        array = self.arrays[name]
        if is_array(array):
            return to_numpy(array, copy=False)
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    def named_arguments(self, args: tuple[Any, ...]) -> NamedChildren:
        return NamedChildren(zip(argument_names(self.signature, len(args)), args, strict=True))

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def has_unread_cache(self) -> bool:
        """Whether it has returned a KV cache, and has never been given one."""
        return False

    def padding_row(self, name: str) -> int | None:
        """The row of an embedding table that is never trained."""
        return None

    def parameter_trees(self) -> list[Any]:
        """The pytree structures in which its parameters are commonly passed to optax."""
        return []

    def input_axis(self, name: str) -> InputAxis:
        return None

    def gates(self, name: str) -> int:
        """The number of gates that a built-in recurrent layer stacks in the array, or else 0."""
        return 0

    def added_biases(self) -> dict[str, tuple[str, int]]:
        """For each recurrent bias: the layer's second bias, and how many of its rows are simply added."""
        return {}

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        saved, self.train, self.replaces_dropout = (self.train, self.replaces_dropout), False, False
        try:
            yield
        finally:
            self.train, self.replaces_dropout = saved


def deterministic_dropout(x: Any, rate: float, *, shares_mask: bool) -> Any:
    """A deterministic substitute for dropout that still depends on its rate, kind and position."""
    return x * (1 - rate / (2 + shares_mask + x * x))
