"""Creates, saves and loads a memory's state."""

import os
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._network import widen
from twinspec.memory import MemoryState, check_state, check_weights, read_state, write_state


def init_state(weights: Sequence[Float[Tensor, "B d_in d_out"]]) -> MemoryState[Tensor]:
    """Memories at the start of a chunk, without momentum, in float32 or wider."""
    check_weights(weights)
    layers = [widen(layer) for layer in weights]
    zeros = torch.zeros(len(layers[0]), dtype=torch.int32, device=layers[0].device)
    return MemoryState(layers, [torch.zeros_like(x) for x in layers], list(layers), zeros, zeros)


def save_state(path: str | os.PathLike[str], state: MemoryState[Tensor]) -> None:
    """Write a safetensors file that either side can go on from."""
    check_state(state)
    write_state(
        path, state.map(lambda x: (widen(x) if x.is_floating_point() else x).numpy(force=True))
    )


def load_state(
    path: str | os.PathLike[str], device: torch.device | str = "cpu"
) -> MemoryState[Tensor]:
    return read_state(path).map(lambda array: torch.tensor(array, device=device))
