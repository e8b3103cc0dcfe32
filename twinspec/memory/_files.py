"""A memory state as named arrays, and the safetensors file that both sides store them in."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinspec.files import read_sealed, write_sealed
from twinspec.memory._records import NO_SEGMENT, MemoryState
from twinspec.memory._shapes import check_state

FORMAT = "gradtwin memory state"
FORMAT_VERSION = 1

_PER_LAYER = ("weights", "momentum", "chunk_start")


def state_to_arrays(state: MemoryState[Any]) -> dict[str, Any]:
    """Flattens a state into arrays with names such as `weights.0`."""
    arrays = {
        f"{field}.{index}": x
        for field in _PER_LAYER
        for index, x in enumerate(getattr(state, field))
    }
    rest = {"position": state.position, "chunk_size": state.chunk_size, "recent": state.recent}
    if state.segment_id is not None and (state.segment_id != NO_SEGMENT).any():
        rest["segment_id"] = state.segment_id
    return arrays | {name: array for name, array in rest.items() if array is not None}


def state_from_arrays(arrays: Mapping[str, Any]) -> MemoryState[Any]:
    """Inverts `state_to_arrays`. Raises `ValueError` unless the arrays make a valid state."""
    depth = sum(name.startswith("weights.") for name in arrays)
    try:
        weights, momentum, chunk_start = (
            [arrays[f"{field}.{i}"] for i in range(depth)] for field in _PER_LAYER
        )
        state = MemoryState(
            weights,
            momentum,
            chunk_start,
            arrays["position"],
            arrays["chunk_size"],
            arrays.get("recent"),
            arrays.get("segment_id", np.full(arrays["position"].shape, NO_SEGMENT, np.int32)),
        )
    except KeyError as error:
        raise ValueError(f"it lacks the array {error}") from None
    check_state(state)
    if unknown := arrays.keys() - state_to_arrays(state).keys():
        raise ValueError(f"it holds the unknown array {min(unknown)!r}")
    outside = (state.position < 0) | (state.position >= state.chunk_size)
    if (outside & (state.position != 0)).any():
        raise ValueError("a row's position lies outside its chunk")
    return state


def write_state(path: str | os.PathLike[str], state: MemoryState[np.ndarray]) -> None:
    """Writes the file atomically, with its format version and a checksum."""
    check_state(state)
    arrays = {name: np.ascontiguousarray(x) for name, x in state_to_arrays(state).items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    write_sealed(Path(path), partial(safetensors.numpy.save, arrays), metadata)


def read_state(path: str | os.PathLike[str]) -> MemoryState[np.ndarray]:
    """Reads the file that `write_state` wrote, and verifies it."""
    with read_sealed(Path(path), "numpy", FORMAT, FORMAT_VERSION) as (arrays, _):
        return state_from_arrays(arrays)
