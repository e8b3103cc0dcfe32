"""Moves the channel axis between torch's position and JAX's, and tests which layout a model takes."""

from contextlib import suppress
from typing import Any

import numpy as np

from parity._backends import make_side
from parity._core.arrays import FLOAT64, Array, norm
from parity._core.inputs import Inputs
from parity._core.pytrees import OUTPUT, KeyPath, map_leaves
from parity._core.side import UNCHANGED, Mode, Side
from parity._core.tolerance import distance
from parity._models.interceptors import is_floating
from parity._models.model import Model

_CHANNEL_LAYERS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "Pool", "Upsample", "Shuffle")


def has_channels(model: Model) -> bool:
    kinds = {kind for layer in model.layers.values() for kind in type(layer).__mro__}
    names = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.")]
    return any(word in name for name in names for word in _CHANNEL_LAYERS)


def move_channels(leaf: Any, source: int, target: int) -> Any:
    """Move an axis of a floating array with three or more axes, and leave any other leaf as it is."""
    return move_axis(leaf, source, target) if is_floating(leaf) and leaf.ndim >= 3 else leaf


def can_run(model: Model, args: tuple[Any, ...]) -> bool:
    side = make_side(lambda *args: model.run({}, args)[0], model.framework)
    return try_outputs(side, Inputs.of(args)) is not None


def to_channels_last(enabled: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return map_leaves(lambda _, leaf: move_channels(leaf, 1, -1), args, OUTPUT) if enabled else args


def move_axis(array: Any, source: int, target: int) -> Any:
    axes = list(range(array.ndim))
    axes.insert(target % array.ndim, axes.pop(source))
    return array.transpose(axes)


def try_outputs(side: Side, inputs: Inputs) -> dict[KeyPath, Array] | None:
    """Return the outputs at the given dtype or else in float64, or None if both raise.

    The comparison itself reports the exception later.
    """
    attempts = [(inputs, UNCHANGED), (inputs.at(FLOAT64), Mode(widen=FLOAT64))]
    for given, mode in attempts:
        with suppress(Exception):
            return side.evaluate(given.varying(()), None, mode).outputs
    return None


def output_error(result: Array, target: Array) -> float:
    return norm(distance(result, target)) if result.shape == target.shape else np.inf
