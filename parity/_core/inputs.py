"""The caller's arguments as NumPy arrays, and the nearby inputs that the harness tries."""

import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    at_precision,
    is_array,
    is_float8,
    is_inexact,
    narrowest,
    precision_of,
    to_numpy,
    typical_magnitude,
    widened,
)
from parity._core.pytrees import OUTPUT, KeyPath, leaves, map_leaves

_MAX_COPIED_SIZE = 1 << 18  # a larger array is not copied until a side is given it
_LARGE = 1 << 23  # with more elements, a run takes seconds and a gradient's memory counts


class Constant:
    """Marks an argument whose gradient should not be checked, such as a floating mask or a target.

    The functions under test receive the value itself, not this wrapper. `search` does not vary it,
    except to shorten its axes.

    Args:
        value: An array, or a pytree of arrays.

    Examples:
        >>> import numpy as np
        >>> from parity import Constant, check_gradients
        >>> loss = lambda x, target: (x - target.detach()).square().sum()
        >>> x, target = np.array([0.3, 0.7]), np.array([1.1, 0.2])
        >>> check_gradients(loss, x, target).verdict
        'differ'
        >>> check_gradients(loss, x, Constant(target)).verdict
        'agree'
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"


class Strides(NamedTuple):
    """An argument's memory layout as the caller gave it, counted in elements."""

    shape: tuple[int, ...]
    steps: tuple[int, ...]
    from_torch: bool


class Sparsity(NamedTuple):
    """A sparse torch tensor as the caller gave it, and which of its elements are stored."""

    tensor: Any
    mask: Array


@dataclass(frozen=True)
class Inputs:
    """The array leaves of a call, and the pytrees to put them back into.

    A change of precision or a jitter is applied when an array is asked for, so that a large model's
    weights are held once.
    """

    stored: Mapping[KeyPath, Array]
    variables: tuple[KeyPath, ...]  # the leaves that are differentiated
    arguments_by_path: Mapping[KeyPath, Any]
    strides: Mapping[KeyPath, Strides] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    devices: Mapping[KeyPath, str] = field(default_factory=dict)  # of the torch tensors
    sparsity: Mapping[KeyPath, Sparsity] = field(default_factory=dict)
    has_weights: bool = False  # then a float64 argument is meant for a model of the weights' dtype
    cast_to: Precision | None = None
    changes: tuple[Callable[[KeyPath, Array], Array], ...] = ()

    @classmethod
    def of(cls, args: Sequence[Any], fn: Callable[..., Any] | None = None) -> "Inputs":
        """Flatten `args`. Each is named after its parameter of `fn`, or else by its position."""
        arrays: dict[KeyPath, Array] = {}
        strides: dict[KeyPath, Strides] = {}
        devices: dict[KeyPath, str] = {}
        sparsity: dict[KeyPath, Sparsity] = {}
        variables: list[KeyPath] = []
        notes: list[str] = []

        def collect(pytree: Any, root: KeyPath, *, constant: bool) -> None:
            for path, leaf in leaves(pytree, root).items():
                if isinstance(leaf, Constant):
                    collect(leaf.value, path, constant=True)
                elif is_array(leaf):
                    arrays[path] = array = to_numpy(
                        leaf, copy=math.prod(leaf.shape) < _MAX_COPIED_SIZE
                    )
                    if not (
                        is_inexact(array) or array.dtype.kind in "biu" or is_float8(array.dtype)
                    ):
                        raise TypeError(
                            f"{path.name} has dtype {array.dtype}; arrays must be numeric"
                        )
                    if is_inexact(array) and not constant:
                        variables.append(path)
                    if found := _strides_of(leaf):
                        strides[path] = found
                    if hasattr(leaf, "is_cuda"):
                        devices[path] = str(leaf.device)
                    if "sparse" in str(getattr(leaf, "layout", "")):
                        sparsity[path] = Sparsity(leaf, mask := np.zeros(array.shape, bool))
                        mask[tuple(to_numpy(leaf.detach().to_sparse().coalesce().indices()))] = True
                elif _holds_arrays(leaf):
                    notes.append(
                        f"{path.name} is a {type(leaf).__name__} that holds arrays. It was passed on "
                        "unchanged, so their gradients were not checked. To check them, register the "
                        "class as a pytree."
                    )

        names = argument_names(fn, len(args))
        roots = {KeyPath((index,), names[index]): arg for index, arg in enumerate(args)}
        for root, arg in roots.items():
            collect(arg, root, constant=False)
        return cls(arrays, tuple(variables), roots, strides, tuple(notes), devices, sparsity)

    @classmethod
    def flat(cls, arrays: Mapping[KeyPath, Array], variables: Sequence[KeyPath]) -> "Inputs":
        """Inputs for a function of one argument: a dictionary with the keys of `arrays`."""
        return cls(arrays, tuple(variables), {OUTPUT: {path: _Slot(path) for path in arrays}})

    def arguments(self, arrays: Mapping[KeyPath, Any]) -> tuple[Any, ...]:
        """Rebuild the call's arguments, with `arrays` as their leaves."""
        fill = partial(_fill, arrays)
        return tuple(map_leaves(fill, arg, root) for root, arg in self.arguments_by_path.items())

    def as_passed(self, paths: Iterable[KeyPath]) -> tuple[Any, ...]:
        """The arguments with copies of these arrays, as a caller would pass them to another check."""
        arrays = {path: _strided(self.array(path), self.strides.get(path)) for path in paths}
        fixed = (p for p, array in arrays.items() if is_inexact(array) and p not in self.variables)
        return self.arguments({**arrays, **{path: Constant(arrays[path]) for path in fixed}})

    def array(self, path: KeyPath) -> Array:
        """A new array, which the caller may overwrite."""
        array = stored = self.stored[path]
        if is_inexact(array):
            for change in self.changes:
                array = change(path, array)
        return array.copy() if array is stored else array

    def changed(self, arrays: Mapping[KeyPath, Any]) -> list[KeyPath]:
        """The inputs whose copies in `arrays` have been written to."""
        return [
            path
            for path, array in arrays.items()
            if to_numpy(array, copy=False).tobytes() != self.array(path).tobytes()
        ]

    def dtype(self, path: KeyPath) -> np.dtype[Any]:
        empty = np.empty(0, self.stored[path].dtype)
        return (empty if self.cast_to is None else at_precision(empty, self.cast_to)).dtype

    @property
    def size(self) -> int:
        return sum(array.size for array in self.stored.values())

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    def arrays(self) -> dict[KeyPath, Array]:
        return {path: self.array(path) for path in self.stored}

    @property
    def precisions(self) -> set[Precision]:
        found = {precision_of(array) for array in self.stored.values() if is_inexact(array)}
        return found if self.cast_to is None else {self.cast_to}

    @property
    def precision(self) -> Precision:
        """The lowest precision among the arrays."""
        return narrowest(*self.precisions)

    def at(self, precision: Precision) -> "Inputs":
        if self.precisions == {precision}:
            return self
        changed = self._changed(lambda _, array: at_precision(array, precision))
        return replace(changed, cast_to=precision)

    def as_meant(self) -> Iterator["Inputs"]:
        """These inputs, and their likely meanings if some are in float64 only because NumPy's are."""
        is_for_narrower = self.has_weights and len(self.precisions) > 1
        if not (is_for_narrower and FLOAT64 in self.precisions):
            yield self
        wide = [p for p, x in self.stored.items() if is_inexact(x) and precision_of(x) == FLOAT64]
        narrower = [self.precision] if len(self.precisions) > 1 else [FLOAT32, BFLOAT16, FLOAT16]
        for precision in narrower if wide else ():
            yield self.updated({path: at_precision(self.stored[path], precision) for path in wide})
        if is_for_narrower and wide:
            yield self

    def varying(self, variables: Iterable[KeyPath]) -> "Inputs":
        return replace(self, variables=tuple(variables))

    def updated(self, arrays: Mapping[KeyPath, Array]) -> "Inputs":
        current = self.array if self.changes else self.stored.__getitem__
        stored = {path: arrays[path] if path in arrays else current(path) for path in self.stored}
        return replace(self, stored=stored, changes=())

    def jittered(self, size: float, rng: np.random.Generator) -> "Inputs":
        """Perturb each element by a relative amount of up to `size`. Zeros are unchanged."""
        seed = int(rng.integers(1 << 62))
        return self._changed(lambda path, array: jitter(array, size, rng_for(path, seed)))

    def shifted_off_ties(self, size: float, rng: np.random.Generator) -> "Inputs":
        """Shift the variables, or else all floats, by about `size`, away from any tie, zero or bound."""

        def shift(array: Array) -> Array:
            wide = widened(array)
            scale = np.where(
                wide == 0, typical_magnitude(wide), np.where(np.isfinite(wide), wide, 0)
            )
            return np.asarray(wide + size * scale * rng.uniform(0.5, 1.5, wide.shape), array.dtype)

        movable = self.variables or [p for p, array in self.stored.items() if is_inexact(array)]
        return self.updated({path: shift(self.array(path)) for path in movable})

    def _changed(self, change: Callable[[KeyPath, Array], Array]) -> "Inputs":
        return replace(self, changes=(*self.changes, change))


def rng_for(path: KeyPath, *seeds: int) -> np.random.Generator:
    """A generator seeded by the key path, so that the order of a side's leaves does not matter."""
    return np.random.default_rng([*seeds, zlib.crc32(repr(path.keys).encode())])


def jitter(array: Array, size: float, rng: np.random.Generator) -> Array:
    # The factors repeat with a prime period, which is much faster for a large model.
    factors = 1 + size * rng.uniform(-1, 1, min(array.size, 65_537))
    result = np.resize(factors.astype(complex if array.dtype.kind == "c" else float), array.shape)
    result *= array
    result = result.astype(array.dtype, copy=False)
    np.copyto(result, array, where=~np.isfinite(result))  # the largest float must not overflow
    return result


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def argument_names(fn: Callable[..., Any] | None, count: int) -> list[str]:
    named = [] if fn is None else parameter_names(fn)
    return [named[index] if index < len(named) else f"args[{index}]" for index in range(count)]


class _Slot:
    def __init__(self, path: KeyPath) -> None:
        self.path = path


def _fill(arrays: Mapping[KeyPath, Any], path: KeyPath, leaf: Any) -> Any:
    # As a closure this would refer to itself, and keep the arrays until the next garbage collection.
    if isinstance(leaf, Constant):
        return map_leaves(partial(_fill, arrays), leaf.value, path)
    return arrays[leaf.path] if isinstance(leaf, _Slot) else arrays.get(path, leaf)


def _strides_of(array: Any) -> Strides | None:
    """None for a contiguous array, and for negative strides, which torch does not support."""
    if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
        steps = tuple(step // array.itemsize for step in array.strides)
        return Strides(array.shape, steps, from_torch=False) if min(steps) >= 0 else None
    if str(getattr(array, "layout", "")) == "torch.strided" and not array.is_contiguous():
        return Strides(tuple(array.shape), tuple(array.stride()), from_torch=True)
    return None


def _strided(array: Array, strides: Strides | None) -> Array:
    """The same values in the given layout, unless its elements overlap."""
    if strides is None or strides.shape != array.shape or not (array.size and all(strides.steps)):
        return array
    memory = np.zeros(np.dot(np.subtract(array.shape, 1), strides.steps) + 1, array.dtype)
    steps = [step * array.itemsize for step in strides.steps]
    strided = np.ndarray(array.shape, array.dtype, memory, strides=steps)
    strided[...] = array
    return strided if strided.tobytes() == array.tobytes() else array


def _holds_arrays(value: Any, depth: int = 4) -> bool:
    """Whether an object that is not a pytree has arrays among its attributes, recursively."""
    if depth == 0 or isinstance(value, type | ModuleType | FunctionType):
        return False
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    try:
        members = leaves([getattr(value, "__dict__", None), slots], OUTPUT).values()
    except ValueError:  # a container that contains itself
        return False
    return any(is_array(member) or _holds_arrays(member, depth - 1) for member in members)
