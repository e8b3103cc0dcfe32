"""A checkpoint's arrays, through orbax."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import keystr


class Arrays(NamedTuple):
    """The parts of a run that are not JSON data, as one pytree."""

    tree: Any

    def describe(self) -> dict[str, str]:
        """What must be the same for a checkpoint to fit."""
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in self._named().items()}

    def write(self, path: Path) -> None:
        try:
            _checkpointer().save(path, self._stored())
        except ValueError as error:  # how its storage layer reports the system's errors
            raise OSError(str(error).partition(" [")[0]) from error

    def read(self, path: Path) -> Any:
        """A tree with the present one's shardings."""
        import orbax.checkpoint as ocp

        restored = _checkpointer().restore(path, args=ocp.args.StandardRestore(self._stored()))
        named = self._named() | restored
        return jax.tree.unflatten(jax.tree.structure(self.tree), named.values())

    def _stored(self) -> dict[str, Any]:
        """Orbax takes no empty array."""
        return {name: x for name, x in self._named().items() if x.size}

    def _named(self) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(self.tree)
        # A NumPy array or a number in a variable becomes a JAX array at the first step.
        return {
            keystr(path, simple=True, separator=".").replace("/", "."): x
            if isinstance(x, jax.Array)
            else jnp.asarray(x)
            for path, x in leaves
        }


def as_read(saved: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """A checkpoint's description, with the dtypes that its arrays are to be read in.

    Release 0.1 kept `slab_adamw`'s moments in the dtype of 16-bit weights, and a variable's NumPy
    array in 64 bits.
    """
    converted = {}
    for name, kind in saved.items():
        if re.fullmatch(r"optimizer\..*moments\..*\.[mn]u", name):
            converted[name] = re.sub(r"^b?float16", "float32", kind)
        elif name.startswith("variables."):
            converted[name] = kind.replace("64[", "32[")
    return {**saved} | {name: kind for name, kind in converted.items() if ours.get(name) == kind}


def check_path(folder: str | os.PathLike[str]) -> None:
    """Orbax takes these for wildcards, and then saves what it cannot read back."""
    path = Path(folder).absolute().as_posix()
    if found := sorted(set(path) & set("[]*?\\")):
        raise ValueError(
            f"orbax cannot keep a checkpoint in {path}, whose name has {found[0]!r}; use another folder"
        )


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # here, since it takes seconds

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())
