"""Creates, saves and loads a memory's state."""

import os
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._network import widen
from twinspec.memory import (
    NO_SEGMENT,
    MemoryState,
    check_state,
    check_weights,
    read_state,
    write_state,
)


def init_state(weights: Sequence[Float[Tensor, "B d_in d_out"]]) -> MemoryState[Tensor]:
    """Creates the state of a memory that nothing has been written to.

    Args:
        weights: The initial weights, one `[B, d_in, d_out]` for each layer. Gradients flow back to them.

    Returns:
        A `MemoryState` at the start of a chunk, with zero momentum, in at least float32.

    Examples:
        >>> import torch
        >>> from torch_impl.memory import init_state
        >>> shapes = (2, 4, 16), (2, 16, 4)
        >>> state = init_state([torch.ones(shape, dtype=torch.bfloat16) for shape in shapes])
        >>> state.weights[0].dtype, state.position.tolist()
        (torch.float32, [0, 0])
    """
    check_weights(weights)
    layers = [widen(layer) for layer in weights]
    zeros = torch.zeros(len(layers[0]), dtype=torch.int32, device=layers[0].device)
    momentum, no_id = [torch.zeros_like(x) for x in layers], zeros + NO_SEGMENT
    return MemoryState(layers, momentum, list(layers), zeros, zeros, None, no_id)


def save_state(path: str | os.PathLike[str], state: MemoryState[Tensor]) -> None:
    """Saves a state as a safetensors file with a checksum, which both PyTorch and JAX can load.

    Args:
        path: The file to write. An existing one is replaced atomically.
        state: The state to save. It may be in the middle of a chunk.

    Examples:
        >>> import torch
        >>> from safetensors.numpy import load_file
        >>> from torch_impl.memory import init_state, save_state
        >>> save_state("memory.safetensors", init_state([torch.ones((1, 2, 2))]))
        >>> sorted(load_file("memory.safetensors"))
        ['chunk_size', 'chunk_start.0', 'momentum.0', 'position', 'weights.0']
    """
    check_state(state)
    write_state(
        path, state.map(lambda x: (widen(x) if x.is_floating_point() else x).numpy(force=True))
    )


def load_state(
    path: str | os.PathLike[str], device: torch.device | str = "cpu"
) -> MemoryState[Tensor]:
    """Loads a state that `save_state` wrote, from either PyTorch or JAX.

    Args:
        path: The file to read.
        device: The device to put the tensors on.

    Returns:
        The `MemoryState`, which continues exactly as the saved one would.

    Raises:
        ValueError: If the file is damaged, holds something else, or has a newer format version.

    Examples:
        >>> import torch
        >>> from torch_impl.memory import init_state, load_state, save_state
        >>> save_state("memory.safetensors", init_state([torch.full((1, 1, 2), 3.0)]))
        >>> load_state("memory.safetensors").weights[0].tolist()
        [[[3.0, 3.0]]]
    """
    return read_state(path).map(lambda array: torch.tensor(array, device=device))
