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
    """The steps taken, and optax's Adam state for each parameter, by group and name."""

    step: Int[Array, ""]
    moments: dict[str, dict[str, optax.ScaleByAdamState]]


def wide_moments(adam: optax.ScaleByAdamState) -> optax.ScaleByAdamState:
    """A squared gradient underflows in float16, and a decay of 0.999 changes no bfloat16."""
    if adam.mu.dtype.itemsize >= 4:
        return adam
    return adam._replace(mu=adam.mu.astype(jnp.float32), nu=adam.nu.astype(jnp.float32))


def shapes_by_group(state: SlabAdamWState) -> dict[str, dict[str, Any]]:
    return {
        group: {name: adam.mu.shape for name, adam in members.items()}
        for group, members in state.moments.items()
    }


def save_state(path: str | os.PathLike[str], state: SlabAdamWState) -> None:
    """The state is an ordinary pytree, so orbax or Flax can store it too."""
    arrays = {"step": state.step} | {
        json.dumps([group, name, field]): array
        for group, members in state.moments.items()
        for name, adam in members.items()
        for field, array in adam._asdict().items()
    }
    notes = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    write_sealed(Path(path), partial(safetensors.flax.save, arrays), notes)


def load_state(path: str | os.PathLike[str]) -> SlabAdamWState:
    """If it is from other groups, the first `update` names the difference."""
    fields: dict[str, dict[str, dict[str, Array]]] = {}
    with read_sealed(Path(path), "flax", FORMAT, FORMAT_VERSION) as (arrays, _):
        step = arrays.pop("step")
        for key, array in arrays.items():
            group, name, field = json.loads(key)
            fields.setdefault(group, {}).setdefault(name, {})[field] = array
        moments = {
            group: {
                name: wide_moments(optax.ScaleByAdamState(**adam)) for name, adam in members.items()
            }
            for group, members in fields.items()
        }
    return SlabAdamWState(jnp.asarray(step), moments)
