"""Pairs the weights of two models by running them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import FLOAT64, Array, is_inexact
from parity._core.inputs import Inputs
from parity._core.program import Node, Program, UntraceableError
from parity._core.pytrees import NamedChildren
from parity._core.runs import SideError
from parity._core.side import UNCHANGED, Mode
from parity._models.model import Model
from parity._pairing.by_name import NamePairing
from parity._pairing.execution import Execution
from parity._pairing.links import Link
from parity._pairing.reference import Reference, Weight, random_weights
from parity._pairing.search import Search
from parity._pairing.wiring import is_weight

Prepare = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class ExecutionPairing(NamedTuple):
    """The result of pairing by execution.

    Attributes:
        is_verified: Whether, with these links, the right model's outputs match values of the left.
        is_ambiguous: Whether the search failed at a weight although all earlier values matched.
        progress: The number of the right model's values that matched.
        left_over: The left weights that are not fully paired, and the unpaired right arrays.
        unreached: The right arrays that no output depends on.
        kept: The right arrays that keep their own values, such as a fixed table.
    """

    links: list[Link]
    is_verified: bool
    is_ambiguous: bool
    progress: int
    left_over: tuple[list[Weight], list[str]]
    unreached: set[str]
    kept: list[str]


class _Traced(NamedTuple):
    program: Program
    arguments: dict[Node, Array]
    weights: dict[Node, str]


def pair_by_execution(
    left: Model, right: Model, args: NamedChildren, layouts: Sequence[Prepare], named: NamePairing
) -> ExecutionPairing:
    """Search with each input layout, with and without merged biases, and return the best result.

    Raises:
        UntraceableError: If a model cannot be run one operation at a time.
    """
    real = {name: left.values(name) for name in left.arrays if name not in left.non_persistent}
    real = {name: array for name, array in real.items() if _is_real(array)}
    unknown = {name: right.values(name) for name in (*right.parameters, *right.statistics)}
    if not all(map(_is_real, unknown.values())):
        raise UntraceableError("it has weights that are not real numbers")
    buffers = {
        link.right_name: link.value({link.left_name: left.values(link.left_name)})
        for link in named.links
        if link.right_name not in unknown and link.arrangement.fits
    }
    is_smaller = sum(x.size for x in unknown.values()) < sum(x.size for x in real.values())
    merges = [is_smaller, not is_smaller] if left.added_biases() else [False]
    with left.eval_mode(), right.eval_mode():
        ports, errors = [], []
        for prepare in layouts:
            try:
                ports.append(_traced(right, args, unknown | buffers, prepare))
            except UntraceableError as error:
                errors.append(error)
        if not ports:
            raise errors[-1]
        attempts = []
        for merges_biases in merges:
            weights = random_weights(left, real, merges_biases=merges_biases)
            original = _traced(left, args, {name: w.values for name, w in weights.items()}, tuple)
            nodes = {node: weights[name] for node, name in original.weights.items()}
            reference = Reference(original.program, nodes, original.arguments)
            groups = {
                size
                for traced in (original, *ports)
                for s in traced.program.shapes
                for size in s[:-1]
            }
            for port in ports:
                attempts.append(_search(reference, port, right, buffers, named, sorted(groups)))
                if attempts[-1].is_verified:
                    return attempts[-1]
    return max(attempts, key=lambda attempt: attempt.progress)


def _search(
    reference: Reference,
    port: _Traced,
    right: Model,
    buffers: Mapping[str, Array],
    named: NamePairing,
    groups: list[int],
) -> ExecutionPairing:
    known = {
        node: np.asarray(buffers[name], np.float64 if is_inexact(buffers[name]) else None)
        for node, name in port.weights.items()
        if name in buffers
    }
    unknown = {node: name for node, name in port.weights.items() if name not in buffers}
    execution = Execution(
        port.program, unknown, port.arguments | known, port.arguments, reference.has
    )
    taken = {weight: list(weight.taken) for weight in reference.weights}
    search = Search(
        execution,
        reference.weights,
        right,
        {link.right_name: link for link in named.links},
        [size for size in groups if 1 < size <= 128],
        right.values,
    )
    search.run(trusts_names=not named.problems)
    left_over = [replace(weight) for weight in taken if weight.free]
    for weight, before in taken.items():
        weight.taken = before
    return ExecutionPairing(
        search.links,
        execution.is_verified,
        search.is_ambiguous,
        execution.matched,
        (left_over, list(dict.fromkeys(search.unpaired))),
        set(unknown.values()) - execution.reached,
        search.kept,
    )


def _traced(
    model: Model, args: NamedChildren, arrays: Mapping[str, Array], prepare: Prepare
) -> _Traced:
    def call(args: NamedChildren, weights: NamedChildren) -> Any:
        return model.run(weights, prepare(tuple(args.values())))[0]

    side = model.side(call)
    inputs = Inputs.of((args, NamedChildren(arrays))).varying(()).at(FLOAT64)
    program = None
    with suppress(Exception):
        program = side.program(inputs, Mode(widen=FLOAT64))
    try:
        program = program or side.program(inputs, UNCHANGED)
    except Exception as error:
        raise UntraceableError(f"{side.name} raised {SideError(side, error).summary}") from error
    nodes = program.inputs.items()
    return _Traced(
        program,
        {node: inputs.array(path) for path, node in nodes if not is_weight(path)},
        {node: path.name for path, node in nodes if is_weight(path)},
    )


def _is_real(array: Array) -> bool:
    return is_inexact(array) and array.dtype.kind != "c"
