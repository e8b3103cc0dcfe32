"""Follows the calls of a model's submodules, in the same way for both frameworks."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from parity._core.arrays import is_array
from parity._core.pytrees import OUTPUT, leaves, map_leaves

# Called in place of a submodule, with its name, the submodule's own call, and the arguments.
Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
End = Literal["input", "output"]


@dataclass(frozen=True)
class ModuleCall:
    """One call of a submodule. The call of the whole model is `ROOT`."""

    name: str
    occurrence: int
    parent: "ModuleCall | None" = field(default=None, compare=False, repr=False)


class Activation(NamedTuple):
    """Identifies an activation: the first floating array that a submodule's call takes or returns."""

    module_call: ModuleCall
    end: End


ROOT = ModuleCall("", 0)


class Scope:
    """An interceptor that tracks which submodule is running.

    Args:
        names: Maps the model's own names to the other model's. Other submodules are then skipped.
    """

    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        self.current, self._names = ROOT, names
        self._counts: Counter[str] = Counter()

    def __call__(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._names is not None and name not in self._names:
            return call(*args, **kwargs)
        name = self._names[name] if self._names else name
        if not name:
            self._counts.clear()
        outer = self.current
        self.current = ModuleCall(name, self._counts[name], outer if name else None)
        self._counts[name] += 1
        try:
            args, kwargs = self.visit(Activation(self.current, "input"), (args, kwargs))
            return self.visit(Activation(self.current, "output"), call(*args, **kwargs))
        finally:
            self.current = outer

    def visit(self, activation: Activation, pytree: Any) -> Any:
        return pytree


class Recorder(Scope):
    """An interceptor that records the activations of one run.

    Args:
        shifts: Zeros to add to some activations. Their gradients are those of the activations.
    """

    def __init__(
        self, names: Mapping[str, str] | None = None, shifts: Mapping[Activation, Any] | None = None
    ) -> None:
        super().__init__(names)
        self.values: dict[Activation, Any] = {}
        self._shifts = shifts or {}

    def visit(self, activation: Activation, pytree: Any) -> Any:
        try:
            first = next(filter(is_floating, leaves(pytree, OUTPUT).values()))
        except (StopIteration, ValueError):  # it has none, or it contains itself
            return pytree
        # torch code may later modify it in place.
        self.values[activation] = (
            first.clone() if hasattr(first, "clone") and not hasattr(first, "aval") else first
        )
        if activation not in self._shifts:
            return pytree
        shifted = first + self._shifts[activation]
        # By identity, so that attention called as (x, x, x) is shifted like one called as (x).
        return map_leaves(lambda _, leaf: shifted if leaf is first else leaf, pytree, OUTPUT)


def is_floating(leaf: Any) -> bool:
    is_dense = (is_array(leaf) or hasattr(leaf, "aval")) and not getattr(leaf, "is_nested", False)
    return is_dense and str(leaf.dtype).endswith(("float16", "float32", "float64"))
