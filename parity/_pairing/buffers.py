"""Pairs the buffers of two models, whose values after a training step are compared."""

from collections import defaultdict
from collections.abc import Callable

from parity._core.arrays import widened
from parity._models.model import Model
from parity._models.names import NameIndex
from parity._pairing.arrangement import Arrangement, in_order
from parity._pairing.links import Link


def paired_buffers(
    left: Model, right: Model, links: list[Link], rename: Callable[[str], str]
) -> list[Link]:
    """The linked buffers, and those that each model keeps to itself but that start out equal."""
    if not (left.marks_buffers and right.marks_buffers):
        return []
    ours, theirs = set(left.buffers), set(right.buffers)
    paired = [k for k in links if k.left_name in ours and k.right_name in theirs and not k.part]
    linked = {k.left_name for k in links}, {k.right_name for k in links}
    alike: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, model in enumerate((left, right)):
        for name in model.buffers:
            if name not in linked[side] and (values := model.values(name)).size:
                alike[values.shape, widened(values).tobytes()][side].append(name)
    for names, others in alike.values():
        index, shape = NameIndex(others), tuple(left.arrays[names[0]].shape) if names else ()
        for name in names:
            if other := others[0] if len(names) == len(others) == 1 else index.find(rename(name)):
                paired.append(Link(name, other, Arrangement(shape, in_order(len(shape)), shape)))
    return paired
