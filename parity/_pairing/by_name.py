"""Pairs each weight of one model with its counterpart in another, by name."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from parity._models.model import Model
from parity._models.names import NameIndex, parent_name
from parity._pairing.arrangement import Arrangement, in_order
from parity._pairing.links import Link, Part


class NamePairing(NamedTuple):
    """The links that the names give, even where shapes do not fit, and any problems with them."""

    links: list[Link]
    problems: list[str]

    def error(self, advice: str, cause: str = "") -> ValueError:
        """A `cause` that kept the models from being run comes first, since it is what to fix."""
        return ValueError(
            f"the models' weights do not pair up by name{cause}. {advice}. Or map the original's names "
            "to the port's with rename, as in {'fc1': 'Dense_0'}, and compare the layers' sizes and "
            f"options, such as use_bias. By name: {'; '.join(self.problems)}"
        )


def pair_by_name(
    left: Model,
    right: Model,
    rename: Callable[[str], str],
    *,
    is_checked: bool,
    placed: tuple[Collection[str], Collection[str]] = ((), ()),
) -> NamePairing:
    """Pair the parameters, the running statistics, and the buffers that both models would save.

    Across frameworks, the torch model is the left one. `placed` are each model's arrays that a
    converter accounts for.
    """
    index = NameIndex(right.aliases)
    found = [
        (name, Link(left_name, right.aliases[alias], arrangement, part))
        for name, left_name in left.aliases.items()
        for part, alias, arrangement in _counterparts(left, right, index, name, rename, is_checked)
        if right.aliases[alias] not in placed[1]
    ]
    is_same_framework = left.framework == right.framework
    if is_checked and not is_same_framework:
        found = _with_transposes(left, found)
    links: dict[str, Link] = {}
    mismatches, collisions = [], []
    for name, link in found:
        shapes = list(link.arrangement.left_shape), list(link.arrangement.right_shape)
        if shapes[0] != shapes[1] if is_same_framework else not link.arrangement.fits:
            mismatches.append(f"{name} {shapes[0]} and {link.right_name} {shapes[1]}")
        if (first := links.setdefault(link.right_name, link)).left_name != link.left_name:
            collisions.append(f"{first.left_name} and {name} both to {link.right_name}")

    covered: Counter[str] = Counter()
    for link in links.values():
        covered[link.left_name] += link.size
    ours, theirs = model_names(left, right)
    problems = {
        "shapes that do not fit": mismatches,
        "names that collide": collisions,
        f"left over in {ours}": [
            name
            for name in (*left.parameters, *left.statistics)
            if covered[name] < math.prod(left.arrays[name].shape)
            and not (mismatches and name in covered)
            and name not in placed[0]
        ],
        f"left over in {theirs}": [
            name
            for name in (*right.parameters, *right.statistics)
            if name not in links and name not in placed[1]
        ],
    }
    weights = {*right.parameters, *right.statistics}
    saved = [
        link
        for link in links.values()
        if link.right_name in weights
        or link.left_name in left.parameters
        or not (link.left_name in left.non_persistent or link.right_name in right.non_persistent)
    ]
    return NamePairing(
        saved, [f"{what}: {join_names(names)}" for what, names in problems.items() if names]
    )


def _with_transposes(left: Model, found: list[tuple[str, Link]]) -> list[tuple[str, Link]]:
    """Transpose a kind of layer's matrices if some fit only so. Its square ones likely follow suit."""

    def kind(name: str, link: Link) -> tuple[type, str] | None:
        is_matrix = link.arrangement.axes == (0, 1)
        return (
            (type(left.layers.get(parent_name(name))), name.rpartition(".")[2])
            if is_matrix
            else None
        )

    def transposed(link: Link) -> Link:
        return link._replace(arrangement=link.arrangement._replace(axes=(1, 0)), is_searched=True)

    kinds = {kind(*one) for one in found if not one[1].arrangement.fits} - {None}
    kinds -= {kind(n, k) for n, k in found if kind(n, k) and not transposed(k).arrangement.fits}
    return [(name, transposed(k) if kind(name, k) in kinds else k) for name, k in found]


def model_names(left: Model, right: Model) -> tuple[str, str]:
    if left.framework == right.framework:
        return "the first", "the second"
    return "torch", "Flax" if right.exposes_layers else "JAX"


def _counterparts(
    left: Model,
    right: Model,
    index: NameIndex,
    name: str,
    rename: Callable[[str], str],
    is_checked: bool,
) -> list[tuple[Part | None, str, Arrangement]]:
    if left.framework != right.framework:
        from parity._pairing.flax_layouts import flax_counterparts  # imports torch

        return flax_counterparts(left, right, index, name, rename, is_checked)
    if (alias := index.find(rename(name))) is None:
        return []
    ours, theirs = left.arrays[left.aliases[name]], right.arrays[right.aliases[alias]]
    return [(None, alias, Arrangement(tuple(ours.shape), in_order(ours.ndim), tuple(theirs.shape)))]


def join_names(names: list[str], limit: int = 30) -> str:
    more = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {more} more" if more > 0 else "")
