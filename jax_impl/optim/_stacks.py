"""Layers that `scan` has stacked into one array."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from twinspec.optim import prefixes, suggestion


class Stack(NamedTuple):
    """`names` and `shape` are those that the layers' arrays would have without the scan."""

    axis: int
    names: list[str]
    shape: tuple[int, ...]


def find_stacks(
    params: Mapping[str, Any], stacked: str | Sequence[str] | Mapping[str, int]
) -> dict[str, Stack]:
    given = [stacked] if isinstance(stacked, str) else stacked
    stacks: dict[str, Stack] = {}
    for prefix, axis in (given if isinstance(given, Mapping) else dict.fromkeys(given, 0)).items():
        shapes = {name: x.shape for name, x in params.items() if prefix in prefixes(name)}
        if not shapes:
            known = [known for name in params for known in prefixes(name)]
            raise ValueError(
                f"stacked has {prefix!r}, which starts no parameter's name{suggestion(prefix, known)}"
            )
        counts = {shape[axis] if 0 <= axis < len(shape) else 0 for shape in shapes.values()}
        if len(counts) > 1 or 0 in counts or shapes.keys() & stacks.keys():
            raise ValueError(
                f"stacked has {prefix!r}, whose arrays are not one stack along axis {axis}: "
                f"their shapes are {sorted(set(shapes.values()))}"
            )
        for name, shape in shapes.items():
            names = [f"{prefix}.{layer}{name[len(prefix) :]}" for layer in range(shape[axis])]
            stacks[name] = Stack(axis, names, shape[:axis] + shape[axis + 1 :])
    return stacks
