"""Finds every block at whose end two models differ, by starting each from the left model's value."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array
from parity._core.blocks import Blocks, Counterparts
from parity._core.program import Node, Program, Step
from parity._core.tolerance import relative_error

Given = Mapping[Node, Callable[[], Any]]

_AFFINE = 1 - 1e-9  # the correlation of a value that has only been scaled and shifted


class End(NamedTuple):
    """Each side's node at the end of a block, and the relative error between them."""

    nodes: tuple[Node, Node]
    error: float


class Restarted(NamedTuple):
    """The right program, in which the `starts` stand for the left model's values at the cuts."""

    program: Program
    starts: dict[Node, Callable[[], Any]]
    ends: list[End]
    outputs: list[End]


class _ReroutedError(Exception):
    """The rest of a recording does not hold, since a restart has changed where its tokens go."""


def restarted(
    blocks: Sequence[Blocks], given: Sequence[Given], routes: Mapping[Node, Array]
) -> Restarted:
    """`routes` are the right program's choices that its recording depends on."""
    left, right = (one.program for one in blocks)
    wanted = {*blocks[0].landmarks, *left.outputs.values()}
    theirs = {node: x for node, x in left.run(given[0]) if node in wanted}
    floating = {
        node: theirs[node]
        for node in blocks[0].landmarks & theirs.keys()
        if theirs[node].dtype.kind == "f"
    }
    counterparts = Counterparts(blocks[0], floating)
    values: dict[Node, Array] = {}
    ends, outputs = [], []

    def restart(node: Node, value: Array) -> Array:
        if node in routes and not np.array_equal(routes[node], value):
            raise _ReroutedError
        if node not in blocks[1].cuts or value.dtype.kind != "f":
            return value
        same = counterparts.same(value, 1e-5)
        found = counterparts.nearest(blocks[1], node, value, None if same is None else [same])
        if found is None or not found.is_credible:
            return value
        error = relative_error(value, found.value)
        # A factor may rightly be applied on either side of a product.
        if same is None and not blocks[1].cuts[node] and found.correlation > _AFFINE:
            return value
        counterparts.passing(found.node, blocks[1].progress(node))
        ends.append(End((found.node, node), error))
        values[node] = found.value
        return found.value

    def watched(step: Step, *arrays: Any) -> list[Array]:
        return list(map(restart, step.outputs, step.compute(*arrays)))

    steps = [step._replace(compute=partial(watched, step)) for step in right.steps]
    with suppress(_ReroutedError):
        last = {node: path for path, node in right.outputs.items() if path in left.outputs}
        for node, value in replace(right, steps=steps).run(given[1]):
            other = left.outputs[last[node]] if node in last else None
            if other in theirs and theirs[other].shape == value.shape:
                outputs.append(End((other, node), relative_error(value, theirs[other])))
    program = replace(right, shapes=list(right.shapes))
    starts = {node: program.node(value.shape) for node, value in values.items()}
    program.steps = [
        s._replace(inputs=tuple(starts.get(n, n) for n in s.inputs)) for s in right.steps
    ]
    if not outputs:  # it may have been cut short
        stop = max((blocks[1].position(end.nodes[1]) for end in ends), default=-1)
        program.steps = program.steps[: stop + 1]
    return Restarted(
        program, {starts[n]: partial(np.asarray, x) for n, x in values.items()}, ends, outputs
    )
