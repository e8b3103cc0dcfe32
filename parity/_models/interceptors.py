"""Records the input and output of each submodule, in the same way for both frameworks."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from parity._core.arrays import is_array
from parity._core.pytrees import OUTPUT, leaves, map_leaves

# Called in place of a submodule, with its name, the submodule's own call, and the arguments.
Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
End = Literal["input", "output"]


class ModuleCall(NamedTuple):
    """One call of a submodule. The call of the whole model is `ROOT`."""

    name: str
    occurrence: int


class Activation(NamedTuple):
    """Identifies an activation: the first floating array that a submodule's call takes or returns."""

    module_call: ModuleCall
    end: End


ROOT = ModuleCall("", 0)


class Recorder:
    """An interceptor that records the activations of one run.

    Args:
        names: Maps the side's own names to torch's. Other submodules are skipped.
        shifts: Zeros to add to some activations. Their gradients are those of the activations.
    """

    def __init__(
        self, names: Mapping[str, str] | None = None, shifts: Mapping[Activation, Any] | None = None
    ) -> None:
        self.values: dict[Activation, Any] = {}
        self.parents: dict[ModuleCall, ModuleCall] = {}  # in the order of calling
        self._names, self._shifts = names, shifts or {}
        self._counts: Counter[str] = Counter()
        self._stack: list[ModuleCall] = []

    def __call__(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._names is not None:
            if name not in self._names:
                return call(*args, **kwargs)
            name = self._names[name]
        module_call = ModuleCall(name, self._counts[name])
        self._counts[name] += 1
        if self._stack:
            self.parents[module_call] = self._stack[-1]
        args, kwargs = self._record(Activation(module_call, "input"), (args, kwargs))
        self._stack.append(module_call)
        output = call(*args, **kwargs)
        self._stack.pop()
        return self._record(Activation(module_call, "output"), output)

    def _record(self, activation: Activation, pytree: Any) -> Any:
        first = next(filter(is_floating, leaves(pytree, OUTPUT).values()), None)
        if first is None:
            return pytree
        self.values[activation] = first * 1  # a copy, since torch code may later modify it in place
        if activation not in self._shifts:
            return pytree
        shifted = first + self._shifts[activation]
        # By identity, so that attention called as (x, x, x) is shifted like one called as (x).
        return map_leaves(lambda _, leaf: shifted if leaf is first else leaf, pytree, OUTPUT)


class Scope:
    """An interceptor that only tracks which submodule is running."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._stack = [ROOT]

    def __call__(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not name:
            self._counts.clear()
        self._stack.append(ModuleCall(name, self._counts[name]))
        self._counts[name] += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._stack.pop()

    def current(self) -> ModuleCall:
        return self._stack[-1]


def is_floating(leaf: Any) -> bool:
    return (is_array(leaf) or hasattr(leaf, "aval")) and "float" in str(leaf.dtype)
