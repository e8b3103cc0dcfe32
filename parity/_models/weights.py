"""Pairs each weight of one model with its counterpart in another, by name."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from parity._models.arrangement import Arrangement, in_order
from parity._models.model import Model
from parity._models.names import NameIndex

_MOST_LISTED = 30


class Link(NamedTuple):
    """An array of the right model, and the rows of the left model's array that it holds."""

    left_name: str  # of a tied array, its first name
    rows: Any
    right_name: str
    arrangement: Arrangement


def link_weights(left: Model, right: Model, rename: Callable[[str], str]) -> list[Link]:
    """A link for every parameter and running statistic, and for any buffer that both hold.

    Across frameworks, the torch model is the left one.
    """
    index = NameIndex(right.aliases)
    links: dict[str, Link] = {}
    misfits, collisions = [], []
    for name, left_name in left.aliases.items():
        for rows, alias, arrangement in _counterparts(left, right, index, name, rename):
            link = Link(left_name, rows, right.aliases[alias], arrangement)
            is_alike = left.framework == right.framework
            shapes = list(arrangement.left_shape), list(arrangement.right_shape)
            if shapes[0] != shapes[1] if is_alike else not arrangement.fits:
                misfits.append(f"{name} {shapes[0]} and {alias} {shapes[1]}")
            if (first := links.setdefault(link.right_name, link)).left_name != left_name:
                collisions.append(f"{first.left_name} and {name} both to {link.right_name}")

    covered: Counter[str] = Counter()
    for link in links.values():
        covered[link.left_name] += math.prod(link.arrangement.right_shape)
    ours, theirs = model_names(left, right)
    problems = {
        "shapes that do not fit": misfits,
        "names that collide": collisions,
        f"left over in {ours}": [
            name
            for name in (*left.parameters, *left.statistics)
            if covered[name] < math.prod(left.arrays[name].shape)
            and not (misfits and name in covered)
        ],
        f"left over in {theirs}": [
            name for name in (*right.parameters, *right.statistics) if name not in links
        ],
    }
    if listed := [f"{what}: {_some(names)}" for what, names in problems.items() if names]:
        raise ValueError(
            f"the modules' weights do not pair up; {'; '.join(listed)}. "
            f"If both have the weight, map {ours}'s name to {theirs}'s with rename, as in "
            "{'fc1': 'Dense_0'}; if not, compare the layers' sizes and options, such as use_bias"
        )
    return list(links.values())


def model_names(left: Model, right: Model) -> tuple[str, str]:
    return ("the first", "the second") if left.framework == right.framework else ("torch", "Flax")


def _counterparts(
    left: Model, right: Model, index: NameIndex, name: str, rename: Callable[[str], str]
) -> list[tuple[Any, str, Arrangement]]:
    if left.framework != right.framework:
        from parity._models.flax_layouts import flax_counterparts  # imports torch

        return flax_counterparts(left, right, index, name, rename)
    if (alias := index.find(rename(name))) is None:
        return []
    ours, theirs = left.arrays[left.aliases[name]], right.arrays[right.aliases[alias]]
    return [(..., alias, Arrangement(tuple(ours.shape), in_order(ours.ndim), tuple(theirs.shape)))]


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
