"""The caller's arguments as private NumPy copies, and the nearby inputs that the harness tries."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parity._core.arrays import (
    Array,
    Precision,
    at_precision,
    is_array,
    is_inexact,
    narrowest,
    precision_of,
    to_numpy,
    typical,
    widened,
)
from parity._core.pytrees import KeyPath, map_leaves


class Constant:
    """Marks an array, or a pytree of them, as an input whose gradient is not checked."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class Inputs:
    """The array leaves of a call, and the pytrees to put them back into."""

    arrays: Mapping[KeyPath, Array]
    variables: tuple[KeyPath, ...]  # the leaves that are differentiated
    skeleton: tuple[Any, ...]  # the arguments, with a `_Slot` where each array was

    @classmethod
    def of(cls, args: Sequence[Any], fn: Callable[..., Any] | None = None) -> "Inputs":
        """Copy `args`, naming each after its parameter of `fn`, or else by its position."""
        arrays: dict[KeyPath, Array] = {}
        variables: list[KeyPath] = []

        def take(path: KeyPath, leaf: Any, constant: bool = False) -> Any:
            if isinstance(leaf, Constant):
                return map_leaves(partial(take, constant=True), leaf.value, path)
            if not is_array(leaf):
                return leaf
            arrays[path] = array = to_numpy(leaf)
            if not (is_inexact(array) or array.dtype.kind in "biu"):
                raise TypeError(f"{path.name} has dtype {array.dtype}; arrays must be numeric")
            if is_inexact(array) and not constant:
                variables.append(path)
            return _Slot(path)

        roots = [
            KeyPath((index,), name) for index, name in enumerate(argument_names(fn, len(args)))
        ]
        skeleton = tuple(map_leaves(take, arg, root) for arg, root in zip(args, roots, strict=True))
        return cls(arrays, tuple(variables), skeleton)

    @classmethod
    def flat(cls, arrays: Mapping[KeyPath, Array], variables: Sequence[KeyPath]) -> "Inputs":
        """Inputs for a function of one argument: a dictionary with the keys of `arrays`."""
        return cls(arrays, tuple(variables), ({path: _Slot(path) for path in arrays},))

    def arguments(self, arrays: Mapping[KeyPath, Any]) -> tuple[Any, ...]:
        """Fresh pytrees that hold `arrays`."""

        def fill(_: KeyPath, leaf: Any) -> Any:
            return arrays[leaf.path] if isinstance(leaf, _Slot) else leaf

        return tuple(map_leaves(fill, self.skeleton, KeyPath((), "args")))

    @property
    def precision(self) -> Precision:
        """The narrowest precision among the arrays."""
        return narrowest(*(precision_of(a) for a in self.arrays.values() if is_inexact(a)))

    def at(self, precision: Precision) -> "Inputs":
        return self._map(lambda array: at_precision(array, precision))

    def varying(self, variables: Iterable[KeyPath]) -> "Inputs":
        return replace(self, variables=tuple(variables))

    def updated(self, arrays: Mapping[KeyPath, Array]) -> "Inputs":
        return replace(self, arrays={**self.arrays, **arrays})

    def jittered(self, size: float, rng: np.random.Generator) -> "Inputs":
        """Each element moved by up to `size` of itself. Zeros stay."""
        return self._map(lambda array: jitter(array, size, rng))

    def off_ties(self, size: float, rng: np.random.Generator) -> "Inputs":
        """The variables, or else all floats, moved by about `size`: off any tie, zero or edge."""

        def move(array: Array) -> Array:
            wide = widened(array)
            scale = np.where(wide == 0, typical(wide), np.where(np.isfinite(wide), wide, 0))
            return np.asarray(wide + size * scale * rng.uniform(0.5, 1.5, wide.shape), array.dtype)

        movable = self.variables or [p for p, array in self.arrays.items() if is_inexact(array)]
        return self.updated({path: move(self.arrays[path]) for path in movable})

    def _map(self, change: Callable[[Array], Array]) -> "Inputs":
        return self.updated({path: change(a) for path, a in self.arrays.items() if is_inexact(a)})


def jitter(array: Array, size: float, rng: np.random.Generator) -> Array:
    # Beyond a prime number of elements the factors repeat, which is far quicker for a large model.
    factors = 1 + size * rng.uniform(-1, 1, min(array.size, 65_537))
    moved = np.resize(factors.astype(complex if array.dtype.kind == "c" else float), array.shape)
    moved *= array
    moved = moved.astype(array.dtype, copy=False)
    np.copyto(moved, array, where=~np.isfinite(moved))  # the largest float must not overflow
    return moved


class _Slot:
    def __init__(self, path: KeyPath) -> None:
        self.path = path


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    """Those that can be given by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def argument_names(fn: Callable[..., Any] | None, count: int) -> list[str]:
    named = [] if fn is None else parameter_names(fn)
    return [named[index] if index < len(named) else f"args[{index}]" for index in range(count)]
