"""A checkpoint's arrays, through orbax."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import keystr

from jax_impl.training._step import RunState


class Arrays(NamedTuple):
    """The parts of a run that are not JSON data."""

    model: nnx.Module
    optimizer: Any  # its state, which includes the schedule's step

    def describe(self) -> dict[str, str]:
        """Describe what must be the same for a checkpoint to load. The keys are stored in it."""
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in self._named().items()}

    def write(self, path: Path) -> None:
        try:
            _checkpointer().save(path, self._non_empty())
        except ValueError as error:  # how its storage layer reports the system's errors
            raise OSError(str(error).partition(" [")[0]) from error

    def read(self, path: Path) -> Any:
        """Read them with the shardings that they have now. The balancer's state is left as None."""
        import orbax.checkpoint as ocp

        restored = _checkpointer().restore(path, args=ocp.args.StandardRestore(self._non_empty()))
        named = self._named() | restored
        return jax.tree.unflatten(jax.tree.structure(self._tree()), named.values())

    def _tree(self) -> RunState:
        return RunState.of(self.model, self.optimizer, None)

    def _non_empty(self) -> dict[str, Any]:
        """Orbax takes no empty array."""
        return {name: x for name, x in self._named().items() if x.size}

    def _named(self) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(self._tree())
        # A NumPy array or a number in a variable becomes a JAX array at the first step.
        return {
            keystr(path, simple=True, separator=".").replace("/", "."): x
            if isinstance(x, jax.Array)
            else jnp.asarray(x)
            for path, x in leaves
        }


def migrate_description(saved: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """A checkpoint's description, with the dtypes that its arrays are to be read in.

    Release 0.1 kept `slab_adamw`'s moments in the dtype of 16-bit weights, and a variable's NumPy
    array in 64 bits.
    """
    converted = {}
    for name, spec in saved.items():
        if re.fullmatch(r"optimizer\..*moments\..*\.[mn]u", name):
            converted[name] = re.sub(r"^b?float16", "float32", spec)
        elif name.startswith("variables."):
            converted[name] = spec.replace("64[", "32[")
    return {**saved} | {name: spec for name, spec in converted.items() if current.get(name) == spec}


def check_path(folder: str | os.PathLike[str]) -> None:
    """Orbax takes these for wildcards, and then saves what it cannot read back."""
    path = Path(folder).absolute().as_posix()
    if wildcards := sorted(set(path) & set("[]*?\\")):
        raise ValueError(
            f"orbax cannot keep a checkpoint in {path}, whose name has {wildcards[0]!r}; use another folder"
        )


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # here, since it takes seconds

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())
