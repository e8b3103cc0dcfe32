"""Walks pytrees of tuples, lists, mappings and dataclasses the same way for both frameworks."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 100


@dataclass(frozen=True)
class KeyPath:
    """Where a leaf sits. Sequences match by index, so a named tuple lines up with a plain one."""

    keys: tuple[Hashable, ...]
    name: str = field(compare=False)

    def child(self, key: Hashable, suffix: str) -> "KeyPath":
        return KeyPath((*self.keys, key), self.name + suffix)


class Labelled(dict[str, Any]):
    """A pytree whose keys are its children's whole names, such as a module's parameter names."""


def map_leaves(visit: Callable[[KeyPath, Any], Any], pytree: Any, path: KeyPath) -> Any:
    """A new pytree with `visit(path, leaf)` for each leaf. None is an empty pytree."""
    if len(path.keys) > MAX_DEPTH:
        raise ValueError(f"{path.name[:40]}... is nested more than {MAX_DEPTH} deep")

    def descend(key: Hashable, suffix: str, child: Any) -> Any:
        return map_leaves(visit, child, path.child(key, suffix))

    if pytree is None:
        return None
    if isinstance(pytree, Labelled):
        paths = {key: KeyPath((*path.keys, key), key) for key in pytree}
        return Labelled({key: map_leaves(visit, pytree[key], paths[key]) for key in pytree})
    if isinstance(pytree, Mapping):
        return {key: descend(key, f"[{key!r}]", child) for key, child in pytree.items()}
    if isinstance(pytree, tuple) and hasattr(pytree, "_fields"):
        named = enumerate(zip(pytree._fields, pytree, strict=True))
        return type(pytree)(*(descend(index, f".{name}", child) for index, (name, child) in named))
    if isinstance(pytree, tuple | list):
        children = [descend(index, f"[{index}]", child) for index, child in enumerate(pytree)]
        return children if isinstance(pytree, list) else tuple(children)
    if dataclasses.is_dataclass(pytree) and not isinstance(pytree, type):
        clone = copy.copy(pytree)
        for name in (member.name for member in dataclasses.fields(pytree)):
            object.__setattr__(clone, name, descend(name, f".{name}", getattr(pytree, name)))
        return clone
    return visit(path, pytree)


def leaves(pytree: Any, path: KeyPath) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    map_leaves(found.setdefault, pytree, path)
    return found


OUTPUT = KeyPath((), "output")
