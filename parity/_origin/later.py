"""Finds the faults behind the first one, each in a block of its own."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress

from parity._core.arrays import FLOAT64, epsilon
from parity._core.blocks import Blocks
from parity._core.conventions import MATRIX_PRODUCTS
from parity._core.program import Node
from parity._core.pytrees import KeyPath
from parity._core.runs import Run
from parity._core.values import EXACT_RTOL, ROUNDED_RTOL
from parity._origin.locating import ScopedSide, tolerance_for
from parity._origin.restarts import restarted
from parity._origin.values import Trace
from parity._origin.walk import Walk
from parity._report import Origin

_JUMP = 8  # a fault exceeds the tolerance by this much at once, where rounding errors creep past it


def later_origins(
    pair: Sequence[Run],
    first: Sequence[Walk],
    is_weight: Callable[[KeyPath], bool],
    scoped_left: ScopedSide,
    port: int,
    guessed: Collection[str],
) -> list[Origin]:
    """The origins in the forward pass that are not at the port's line of the `first` one.

    One that comes after a `guessed` weight in its block may be the guess's fault, and is left out. The list
    is empty if the models cannot be replayed with restarts, which leaves the verdict as it is.
    """
    with suppress(Exception):
        return _later_origins(pair, first, is_weight, scoped_left, port, guessed)
    return []


def _later_origins(
    pair: Sequence[Run],
    first: Sequence[Walk],
    is_weight: Callable[[KeyPath], bool],
    scoped_left: ScopedSide,
    port: int,
    guessed: Collection[str],
) -> list[Origin]:
    blocks, given, roots = [], [], []
    for run, (side, scope) in zip(pair, (scoped_left, (pair[1].side, lambda: None)), strict=True):
        program = side.program(run.inputs, run.mode(run.inputs), None, scope)
        weights = [node for path, node in program.inputs.items() if is_weight(path)]
        roots.append(set(program.inputs.values()) - set(weights))
        blocks.append(Blocks(program, roots[-1], weights))
        given.append(program.feed(run.inputs.array, {}))
    if not all(one.cuts for one in blocks):
        return []
    choices = program.choices(weights) if pair[1].side.framework == "torch" else set()
    routes = {n: x for n, x in program.run(given[1]) if n in choices} if choices else {}
    right = restarted(blocks, given, routes)
    is_rounded = any(
        epsilon(r.precision) > epsilon(FLOAT64) or r.inspection.constants for r in pair
    )
    least = _JUMP * ROUNDED_RTOL if is_rounded else EXACT_RTOL
    faulty = [end for end in (*right.ends, *right.outputs) if end.error > least]
    if len(faulty) < 2 and not any(end.nodes[1] not in first[1].behind for end in faulty):
        return []
    traces = [
        Trace(blocks[0].program, given[0], roots[0]),
        Trace(right.program, given[1] | right.starts, roots[1], right.starts),
    ]
    for trace in traces:
        trace.sample()
    traces[0].search(traces[1])
    traces[1].search(traces[0])
    starts = [{end.nodes[0] for end in right.ends}, set(right.starts)]
    unsure = {node for path, node in blocks[0].program.inputs.items() if path.name in guessed}
    seen, found = {_identity(first, port)}, {}
    for end in faulty:
        for tolerance in tolerance_for(end.error), *[ROUNDED_RTOL] * is_rounded:
            walks = [
                Walk(trace, [node], tolerance, stops - {node})
                for trace, node, stops in zip(traces, end.nodes, starts, strict=True)
            ]
            distances = [walk.distance for walk in walks if walk.unmatched]
            if not is_rounded or min(distances, default=1) >= ROUNDED_RTOL:
                break
        if max(distances, default=1) < _JUMP * tolerance:
            continue
        if not _is_in_step(walks, blocks, end.nodes) or _follows(
            walks[0], blocks[0], starts[0], unsure
        ):
            continue
        identity = _identity(walks, port)
        if identity not in seen and not _contains(walks, first):
            left, theirs = (walk.site(run.name) for walk, run in zip(walks, pair, strict=True))
            found[identity] = Origin(direction="forward", left=left, right=theirs)
        seen.add(identity)
    return [origin for origin in found.values() if origin.left.lines or origin.right.lines]


def _identity(walks: Sequence[Walk], port: int) -> Hashable:
    """The port's line. A product with a weight only shows a fault before it, in a line that many share."""
    walk = walks[port] if walks[port].first else walks[1 - port]
    if walk.first is None:
        return None
    before = walk.line_before if walk.first.name in MATRIX_PRODUCTS else None
    return walk.first.source.line, before


def _is_in_step(walks: Sequence[Walk], blocks: Sequence[Blocks], ends: Sequence[Node]) -> bool:
    """Whether both sides first differ at one depth. If not, a restart has taken another block's value."""
    spans = [
        [one.depth(end) - max(map(one.depth, nodes)) for nodes in (step.outputs, step.inputs)]
        for walk, one, end in zip(walks, blocks, ends, strict=True)
        for step in [one.program.steps[index] for index in walk.unmatched[:1]]
    ]
    return bool(spans) and max(span[0] for span in spans) <= min(span[1] for span in spans)


def _follows(
    walk: Walk, blocks: Blocks, starts: Collection[Node], weights: Collection[Node]
) -> bool:
    """Whether the first operation's data has met one of these weights since its block's start."""
    inputs = walk.first.inputs if walk.first else ()
    pending, seen = [node for node in inputs if node in blocks.live], set[Node]()
    while pending:
        if (node := pending.pop()) not in seen and node not in starts:
            seen.add(node)
            pending += (
                blocks.program.steps[blocks.producers[node]].inputs
                if node in blocks.producers
                else ()
            )
    return not seen.isdisjoint(weights)


def _contains(walks: Collection[Walk], first: Sequence[Walk]) -> bool:
    """Whether this is the first origin's block, where other weights may show the fault at another line."""
    pairs = zip(walks, first, strict=True)
    return any(
        earlier.unmatched and earlier.unmatched[0] in walk.unmatched for walk, earlier in pairs
    )
