"""Walks nests of tuples, lists, mappings and dataclasses the same way for both frameworks."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 100


@dataclass(frozen=True)
class Place:
    """Where a leaf sits. Sequences match by index, so a named tuple lines up with a plain one."""

    keys: tuple[Hashable, ...]
    name: str = field(compare=False)

    def child(self, key: Hashable, suffix: str) -> "Place":
        return Place((*self.keys, key), self.name + suffix)


class Labelled(dict[str, Any]):
    """A nest whose keys are its children's whole names, such as a module's parameter names."""


def map_leaves(visit: Callable[[Place, Any], Any], nest: Any, place: Place) -> Any:
    """A new nest with `visit(place, leaf)` for each leaf. None is an empty nest."""
    if len(place.keys) > MAX_DEPTH:
        raise ValueError(f"{place.name[:40]}... is nested more than {MAX_DEPTH} deep")

    def descend(key: Hashable, suffix: str, child: Any) -> Any:
        return map_leaves(visit, child, place.child(key, suffix))

    if nest is None:
        return None
    if isinstance(nest, Labelled):
        places = {key: Place((*place.keys, key), key) for key in nest}
        return Labelled({key: map_leaves(visit, nest[key], places[key]) for key in nest})
    if isinstance(nest, Mapping):
        return {key: descend(key, f"[{key!r}]", child) for key, child in nest.items()}
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        named = enumerate(zip(nest._fields, nest, strict=True))
        return type(nest)(*(descend(index, f".{name}", child) for index, (name, child) in named))
    if isinstance(nest, tuple | list):
        children = [descend(index, f"[{index}]", child) for index, child in enumerate(nest)]
        return children if isinstance(nest, list) else tuple(children)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        clone = copy.copy(nest)
        for name in (member.name for member in dataclasses.fields(nest)):
            object.__setattr__(clone, name, descend(name, f".{name}", getattr(nest, name)))
        return clone
    return visit(place, nest)


def leaves(nest: Any, place: Place) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    map_leaves(found.setdefault, nest, place)
    return found


OUTPUT = Place((), "output")
