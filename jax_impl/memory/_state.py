"""Creates, saves and loads a memory's state."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_impl.memory._network import widen
from twinspec.memory import MemoryState, check_state, check_weights, read_state, write_state


def init_state(weights: Sequence[Float[Array, "B d_in d_out"]]) -> MemoryState[Array]:
    """Memories at the start of a chunk, without momentum, in float32 or wider."""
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
    )


def save_state(path: str | os.PathLike[str], state: MemoryState[Array]) -> None:
    """Write a safetensors file that either side can go on from."""
    check_state(state)
    write_state(
        path,
        state.map(lambda x: np.asarray(widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)),
    )


def load_state(path: str | os.PathLike[str]) -> MemoryState[Array]:
    state = read_state(path)
    if state.weights[0].dtype != jnp.result_type(state.weights[0]):
        raise ValueError(f"{path} holds float64, which JAX would downcast; enable jax_enable_x64")
    return state.map(jnp.asarray)
