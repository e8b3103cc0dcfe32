"""Moves the channel axis between torch's position and JAX's, and finds which layout a model takes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array, is_array, norm, to_numpy
from parity._core.conventions import CHANNEL_LAYERS
from parity._core.inputs import Constant, Inputs
from parity._core.pytrees import OUTPUT, KeyPath, map_leaves
from parity._core.tolerance import distance
from parity._models.interceptors import is_floating
from parity._models.model import Model

Outputs = Mapping[KeyPath, Array]


class Channels(NamedTuple):
    """Whether the right model takes its inputs with the channels last, and which outputs it gives so."""

    are_last: bool = False
    moved_outputs: frozenset[KeyPath] = frozenset()

    def moved(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_leaves(lambda _, x: _move(x, 1, -1), args, OUTPUT) if self.are_last else args


def has_channels(model: Model) -> bool:
    kinds = {kind for layer in model.layers.values() for kind in type(layer).__mro__}
    names = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.")]
    return any(word in name for name in names for word in CHANNEL_LAYERS)


def to_channels_first(args: tuple[Any, ...]) -> tuple[Any, ...]:
    def move(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Constant):
            return Constant(map_leaves(move, leaf.value, path))
        return _move(to_numpy(leaf), -1, 1) if is_array(leaf) else leaf

    return tuple(map_leaves(move, args, OUTPUT))


def can_run(model: Model, args: tuple[Any, ...], *, channels_last: bool = False) -> bool:
    """Whether a model takes these inputs. A JAX model is only traced."""
    side = model.side(
        lambda args, weights: model.run(weights, Channels(channels_last).moved(args))[0]
    )
    inputs = Inputs.of((args, {name: model.values(name) for name in model.parameters}))
    for meant in inputs.as_meant():
        with suppress(Exception):
            side.warm_up(meant)
            return True
    return False


def best_channels(results: Mapping[bool, tuple[Outputs, Outputs]]) -> Channels:
    """Choose by shape, and then by a clearly lower error, given both sides' outputs for each `are_last`."""
    errors: dict[Channels, float] = {}
    for are_last, (expected, actual) in results.items():
        moved, total = set(), 0.0
        for path, target in expected.items():
            result = actual.get(path, np.empty(0))
            by_move = {False: _error(result, target)}
            if result.ndim >= 3:
                by_move[True] = _error(np.moveaxis(result, -1, 1), target)
            # With a fault in the port neither fits well, and the outputs follow the inputs.
            if is_moved := min(by_move, key=lambda m: by_move[m] * (1 if m == are_last else 2)):
                moved.add(path)
            total += by_move[is_moved]
        errors[Channels(are_last, frozenset(moved))] = total * (1 if are_last else 2)
    return min(errors, key=errors.__getitem__)


def move_axis(array: Any, source: int, target: int) -> Any:
    axes = list(range(array.ndim))
    axes.insert(target % array.ndim, axes.pop(source))
    return array.transpose(axes)


def _move(leaf: Any, source: int, target: int) -> Any:
    return move_axis(leaf, source, target) if is_floating(leaf) and leaf.ndim >= 3 else leaf


def _error(result: Array, target: Array) -> float:
    return norm(distance(result, target)) if result.shape == target.shape else np.inf
