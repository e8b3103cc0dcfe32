"""Watches what goes into and comes out of each submodule, the same way in both frameworks."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from parity._core.arrays import is_array
from parity._core.pytrees import OUTPUT, leaves, map_leaves

# Called in place of a submodule, with its name, the submodule's own call, and the arguments.
Tap = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
End = Literal["input", "output"]


class Visit(NamedTuple):
    """One call of a submodule. The whole model's is `ROOT`."""

    name: str
    occurrence: int


class Point(NamedTuple):
    """The first floating array that a visit takes, or returns."""

    visit: Visit
    end: End


ROOT = Visit("", 0)


class Recorder:
    """A tap for one run.

    Args:
        names: From the side's own names to torch's. Other submodules are passed over.
        shifts: Zeros to add at some points; their gradient is the gradient there.
    """

    def __init__(
        self, names: Mapping[str, str] | None = None, shifts: Mapping[Point, Any] | None = None
    ) -> None:
        self.values: dict[Point, Any] = {}
        self.parents: dict[Visit, Visit] = {}  # in the order of calling
        self._names, self._shifts = names, shifts or {}
        self._counts: Counter[str] = Counter()
        self._stack: list[Visit] = []

    def __call__(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._names is not None:
            if name not in self._names:
                return call(*args, **kwargs)
            name = self._names[name]
        visit = Visit(name, self._counts[name])
        self._counts[name] += 1
        if self._stack:
            self.parents[visit] = self._stack[-1]
        args, kwargs = self._pass(Point(visit, "input"), (args, kwargs))
        self._stack.append(visit)
        output = call(*args, **kwargs)
        self._stack.pop()
        return self._pass(Point(visit, "output"), output)

    def _pass(self, point: Point, pytree: Any) -> Any:
        first = next(filter(is_floating, leaves(pytree, OUTPUT).values()), None)
        if first is None:
            return pytree
        self.values[point] = first * 1  # a copy, as torch code may go on to work in place
        if point not in self._shifts:
            return pytree
        shifted = first + self._shifts[point]
        # By identity, so that attention called as (x, x, x) is shifted like one called as (x).
        return map_leaves(lambda _, leaf: shifted if leaf is first else leaf, pytree, OUTPUT)


class Scope:
    """A tap that only knows which visit is running."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._stack = [ROOT]

    def __call__(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not name:
            self._counts.clear()
        self._stack.append(Visit(name, self._counts[name]))
        self._counts[name] += 1
        try:
            return call(*args, **kwargs)
        finally:
            self._stack.pop()

    def current(self) -> Visit:
        return self._stack[-1]


def is_floating(leaf: Any) -> bool:
    return (is_array(leaf) or hasattr(leaf, "aval")) and "float" in str(leaf.dtype)
