"""Creates, saves and loads a memory's state."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_impl.memory._network import widen
from twinspec.memory import (
    NO_SEGMENT,
    MemoryState,
    check_state,
    check_weights,
    read_state,
    write_state,
)


def init_state(weights: Sequence[Float[Array, "B d_in d_out"]]) -> MemoryState[Array]:
    """Creates the state of a memory that nothing has been written to.

    Args:
        weights: The initial weights, one `[B, d_in, d_out]` for each layer. Gradients flow back to them.

    Returns:
        A `MemoryState` at the start of a chunk, with zero momentum, in at least float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import init_state
        >>> shapes = (2, 4, 16), (2, 16, 4)
        >>> state = init_state([jnp.ones(shape, dtype=jnp.bfloat16) for shape in shapes])
        >>> state.weights[0].dtype, state.position.tolist()
        (dtype('float32'), [0, 0])
    """
    check_weights(weights)
    layers = [widen(layer) for layer in weights]
    # A position that is known under `jit` saves the scan a chunk.
    with jax.ensure_compile_time_eval():
        position, chunk_size = (jnp.zeros(len(layers[0]), jnp.int32) for _ in range(2))
    # Each field has its own buffer, so that the state can be donated.
    return MemoryState(
        layers,
        [jnp.zeros_like(x) for x in layers],
        [x.copy() for x in layers],
        position,
        chunk_size,
        segment_id=jnp.full_like(position, NO_SEGMENT),
    )


def save_state(path: str | os.PathLike[str], state: MemoryState[Array]) -> None:
    """Saves a state as a safetensors file with a checksum, which both PyTorch and JAX can load.

    Args:
        path: The file to write. An existing one is replaced atomically.
        state: The state to save. It may be in the middle of a chunk.

    Examples:
        >>> import jax.numpy as jnp
        >>> from safetensors.numpy import load_file
        >>> from jax_impl.memory import init_state, save_state
        >>> save_state("memory.safetensors", init_state([jnp.ones((1, 2, 2))]))
        >>> sorted(load_file("memory.safetensors"))
        ['chunk_size', 'chunk_start.0', 'momentum.0', 'position', 'weights.0']
    """
    check_state(state)
    write_state(
        path,
        state.map(lambda x: np.asarray(widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)),
    )


def load_state(path: str | os.PathLike[str]) -> MemoryState[Array]:
    """Loads a state that `save_state` wrote, from either PyTorch or JAX.

    Args:
        path: The file to read.

    Returns:
        The `MemoryState`, which continues exactly as the saved one would.

    Raises:
        ValueError: If the file is damaged, holds something else, or has a newer format version.
            Also if it holds float64 and `jax_enable_x64` is off.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.memory import init_state, load_state, save_state
        >>> save_state("memory.safetensors", init_state([jnp.full((1, 1, 2), 3.0)]))
        >>> load_state("memory.safetensors").weights[0].tolist()
        [[[3.0, 3.0]]]
    """
    state = read_state(path)
    if state.weights[0].dtype != jnp.result_type(state.weights[0]):
        raise ValueError(f"{path} holds float64, which JAX would downcast; enable jax_enable_x64")
    return state.map(jnp.asarray)
