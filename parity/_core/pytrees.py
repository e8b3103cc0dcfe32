"""Traverses pytrees in the same way for every framework, so that their key paths match."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parity._frameworks import flatten_registered

MAX_DEPTH = 100


@dataclass(frozen=True)
class KeyPath:
    """The path to a leaf. Sequences are keyed by index, so a named tuple matches a plain one."""

    keys: tuple[Hashable, ...]
    name: str = field(compare=False)


OUTPUT = KeyPath((), "output")
LAYERS = "(layers)"  # the key of the activations that a model's run returns beside its results


class NamedChildren(dict[str, Any]):
    """A dict whose keys are its children's full names, such as a module's parameter names."""


class _Node(NamedTuple):
    keys: Sequence[Hashable]
    suffixes: Sequence[str]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


def map_leaves(visit: Callable[[KeyPath, Any], Any], pytree: Any, path: KeyPath) -> Any:
    """A new pytree with `visit(path, leaf)` for each leaf. None is an empty pytree."""
    if pytree is None:
        return None
    if (node := _flatten_once(pytree)) is None:
        return visit(path, pytree)
    children = zip(node.children, _paths(pytree, node, path), strict=True)
    return node.rebuild([map_leaves(visit, child, child_path) for child, child_path in children])


def leaves(pytree: Any, path: KeyPath) -> dict[KeyPath, Any]:
    if pytree is None:
        return {}
    if (node := _flatten_once(pytree)) is None:
        return {path: pytree}
    found: dict[KeyPath, Any] = {}
    for child, child_path in zip(node.children, _paths(pytree, node, path), strict=True):
        found |= leaves(child, child_path)
    return found


def _paths(pytree: Any, node: _Node, path: KeyPath) -> list[KeyPath]:
    if len(path.keys) >= MAX_DEPTH and node.children:
        raise ValueError(f"{path.name[:40]}... is nested more than {MAX_DEPTH} deep")
    prefix = "" if isinstance(pytree, NamedChildren) else path.name
    named = zip(node.keys, node.suffixes, strict=True)
    return [KeyPath((*path.keys, key), prefix + suffix) for key, suffix in named]


def _flatten_once(value: Any) -> _Node | None:
    """One level of a pytree, or None for a leaf."""
    if isinstance(value, Mapping):
        return _flatten_mapping(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        suffixes = [f".{name}" for name in value._fields]
        return _Node(range(len(value)), suffixes, value, lambda new: type(value)(*new))
    if isinstance(value, tuple | list):
        suffixes = [f"[{index}]" for index in range(len(value))]
        return _Node(range(len(value)), suffixes, value, list if isinstance(value, list) else tuple)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _flatten_dataclass(value)
    return None if hasattr(value, "__array__") else _flatten_registered(value)


def _flatten_mapping(value: Mapping[Any, Any]) -> _Node:
    keys, has_full_names = list(value), isinstance(value, NamedChildren)
    if not (type(value) is dict or has_full_names):
        registered = _flatten_registered(value)
        if registered and set(registered.keys) == set(keys):  # it keeps its class
            position = {key: index for index, key in enumerate(keys)}
            return _flatten_mapping(dict(value))._replace(
                rebuild=lambda new: registered.rebuild(
                    [new[position[key]] for key in registered.keys]
                )
            )
    suffixes = keys if has_full_names else [f"[{key!r}]" for key in keys]
    kind = NamedChildren if has_full_names else dict
    return _Node(
        keys, suffixes, list(value.values()), lambda new: kind(zip(keys, new, strict=True))
    )


def _flatten_dataclass(value: Any) -> _Node:
    names = [member.name for member in dataclasses.fields(value)]

    def rebuild(children: list[Any]) -> Any:
        clone = copy.copy(value)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(clone, name, child)
        return clone

    return _Node(names, [f".{name}" for name in names], [getattr(value, n) for n in names], rebuild)


def _flatten_registered(value: Any) -> _Node | None:
    if (flattened := flatten_registered(value)) is None:
        return None
    keys, children, rebuild = flattened
    suffixes = [f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys]
    return _Node(keys, suffixes, children, rebuild)
