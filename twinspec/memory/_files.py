"""A memory state as named arrays, and the safetensors file that either side keeps them in."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinspec.files import read_sealed, write_sealed
from twinspec.memory._records import MemoryState
from twinspec.memory._shapes import check_state

FORMAT = "gradtwin memory state"
FORMAT_VERSION = 1

_LAYERED = ("weights", "momentum", "chunk_start")


def state_to_arrays(state: MemoryState[Any]) -> dict[str, Any]:
    arrays = {
        f"{field}.{index}": x for field in _LAYERED for index, x in enumerate(getattr(state, field))
    }
    rest = {"position": state.position, "chunk_size": state.chunk_size, "recent": state.recent}
    return arrays | {name: array for name, array in rest.items() if array is not None}


def state_from_arrays(arrays: Mapping[str, Any]) -> MemoryState[Any]:
    depth = sum(name.startswith("weights.") for name in arrays)
    try:
        weights, momentum, chunk_start = (
            [arrays[f"{field}.{i}"] for i in range(depth)] for field in _LAYERED
        )
        state = MemoryState(
            weights,
            momentum,
            chunk_start,
            arrays["position"],
            arrays["chunk_size"],
            arrays.get("recent"),
        )
    except KeyError as error:
        raise ValueError(f"it lacks the array {error}") from None
    check_state(state)
    if strays := arrays.keys() - state_to_arrays(state).keys():
        raise ValueError(f"it holds the unknown array {min(strays)!r}")
    outside = (state.position < 0) | (state.position >= state.chunk_size)
    if (outside & (state.position != 0)).any():
        raise ValueError("a row's position lies outside its chunk")
    return state


def write_state(path: str | os.PathLike[str], state: MemoryState[np.ndarray]) -> None:
    check_state(state)
    arrays = {name: np.ascontiguousarray(x) for name, x in state_to_arrays(state).items()}
    notes = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    write_sealed(Path(path), partial(safetensors.numpy.save, arrays), notes)


def read_state(path: str | os.PathLike[str]) -> MemoryState[np.ndarray]:
    with read_sealed(Path(path), "numpy", FORMAT, FORMAT_VERSION) as (arrays, _):
        return state_from_arrays(arrays)
