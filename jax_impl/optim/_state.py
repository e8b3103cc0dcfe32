"""`slab_adamw`'s state, and a safetensors file that holds it."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
import safetensors.flax
from jaxtyping import Array, Int

from twinspec.files import read_sealed, write_sealed

FORMAT = "gradtwin slab_adamw"
FORMAT_VERSION = 1


class SlabAdamWState(NamedTuple):
    """The state of `slab_adamw`, an ordinary pytree.

    Attributes:
        step: The number of steps taken, as an int32 scalar.
        moments: Each parameter's `optax.ScaleByAdamState`, by group name and then by dotted name.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.optim import slab_adamw
        >>> params = {"attn": {"kernel": jnp.ones((2, 2), jnp.bfloat16)}}
        >>> state = slab_adamw(params).init(params)
        >>> int(state.step), state.moments["shared/attn"]["attn.kernel"].nu.dtype
        (0, dtype('float32'))
    """

    step: Int[Array, ""]
    moments: dict[str, dict[str, optax.ScaleByAdamState]]


def upcast_moments(adam: optax.ScaleByAdamState) -> optax.ScaleByAdamState:
    """A squared gradient underflows in float16, and bfloat16 rounds a decay of 0.999 away."""
    if adam.mu.dtype.itemsize >= 4:
        return adam
    return adam._replace(mu=adam.mu.astype(jnp.float32), nu=adam.nu.astype(jnp.float32))


def shapes_by_group(state: SlabAdamWState) -> dict[str, dict[str, Any]]:
    return {
        group: {name: adam.mu.shape for name, adam in members.items()}
        for group, members in state.moments.items()
    }


def save_state(path: str | os.PathLike[str], state: SlabAdamWState) -> None:
    """Writes a state of `slab_adamw` to a safetensors file with a checksum, atomically.

    The state is an ordinary pytree, so Orbax or Flax can store it too.

    Args:
        path: The file to create or replace.
        state: The state to write.

    Examples:
        >>> import os
        >>> import jax.numpy as jnp
        >>> from jax_impl.optim import save_state, slab_adamw
        >>> params = {"kernel": jnp.ones((2, 2))}
        >>> save_state("adamw.safetensors", slab_adamw(params).init(params))
        >>> os.path.exists("adamw.safetensors")
        True
    """
    arrays = {"step": state.step} | {
        json.dumps([group, name, field]): array
        for group, members in state.moments.items()
        for name, adam in members.items()
        for field, array in adam._asdict().items()
    }
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    write_sealed(Path(path), partial(safetensors.flax.save, arrays), metadata)


def load_state(path: str | os.PathLike[str]) -> SlabAdamWState:
    """Reads a state that `save_state` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The state, with moments of at least float32. If it is from other groups than the optimizer's,
        the first `update` raises an error that names the difference.

    Raises:
        ValueError: If the file is damaged, holds something else, or is of a newer format.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax_impl.optim import load_state, save_state, slab_adamw
        >>> params = {"kernel": jnp.ones((2, 2))}
        >>> tx = slab_adamw(params)
        >>> _, state = jax.jit(tx.update)(params, tx.init(params), params)
        >>> save_state("adamw.safetensors", state)
        >>> int(load_state("adamw.safetensors").step)
        1
    """
    fields: dict[str, dict[str, dict[str, Array]]] = {}
    with read_sealed(Path(path), "flax", FORMAT, FORMAT_VERSION) as (arrays, _):
        step = arrays.pop("step")
        for key, array in arrays.items():
            group, name, field = json.loads(key)
            fields.setdefault(group, {}).setdefault(name, {})[field] = array
        moments = {
            group: {
                name: upcast_moments(optax.ScaleByAdamState(**adam))
                for name, adam in members.items()
            }
            for group, members in fields.items()
        }
    return SlabAdamWState(jnp.asarray(step), moments)
