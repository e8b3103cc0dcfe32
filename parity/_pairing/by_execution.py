"""Pairs the weights of two models by running them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from parity._core.arrays import Array, is_inexact
from parity._core.program import UntraceableError
from parity._core.pytrees import NamedChildren
from parity._models.model import Model
from parity._pairing.by_name import NamePairing
from parity._pairing.execution import Execution
from parity._pairing.links import Link
from parity._pairing.provenance import Provenance
from parity._pairing.reference import Reference
from parity._pairing.search import Search
from parity._pairing.tracing import Prepare, Traced, traced
from parity._pairing.weights import Weight, random_like, random_weights

_MAX_HEADS = 128
_MAX_DRAWS = 24  # of the routers' weights; each costs a run


class ExecutionPairing(NamedTuple):
    """The result of pairing by execution. The lists of right arrays are those of `Search`.

    Attributes:
        is_verified: Whether, with these links, the right model's outputs match values of the left.
        is_complete: Whether those values are the left model's outputs.
        progress: The number of the right model's values that matched.
        left_over: The left weights that are not fully paired, and the unpaired right arrays.
        unreached: The right arrays that no output depends on.
        stops_elsewhere: Whether the values first part at something other than an unpaired array.
    """

    links: list[Link]
    is_verified: bool
    is_complete: bool
    progress: int
    left_over: tuple[list[Weight], list[str]]
    unreached: set[str]
    kept: list[str]
    idle: list[str]
    unconfirmed: list[str]
    doubtful: list[str]
    stops_elsewhere: bool


def pair_by_execution(
    left: Model,
    right: Model,
    args: NamedChildren,
    layouts: Sequence[Prepare],
    named: NamePairing,
    given: Provenance | None = None,
) -> ExecutionPairing:
    """Search with each input layout, with and without merged biases, and return the best result.

    Args:
        given: A converter for some of the port's arrays, which are then not searched for.

    Raises:
        UntraceableError: If a model cannot be run one operation at a time.
    """
    real = {name: left.values(name) for name in left.arrays if name not in left.non_persistent}
    real = {name: array for name, array in real.items() if _is_real(array)}
    own = {name: right.values(name) for name in (*right.parameters, *right.statistics)}
    if not all(map(_is_real, own.values())):
        raise UntraceableError("it has weights that are not real numbers")
    buffers = [k for k in named.links if k.right_name not in own and k.arrangement.fits]
    is_smaller = sum(x.size for x in own.values()) < sum(x.size for x in real.values())
    attempts, errors = [], []
    with left.eval_mode(), right.eval_mode():
        for merges_biases in [is_smaller, not is_smaller] if left.added_biases() else [False]:
            weights = random_weights(left, real, merges_biases=merges_biases)
            original = _with_every_expert(left, args, weights)
            known = _converted(given, left, weights) if given else {}
            values = {name: weight.values for name, weight in weights.items()}
            for link in (link for link in buffers if link.right_name not in known):
                source = values.get(link.left_name, left.values(link.left_name))
                known[link.right_name] = link.value({link.left_name: source})
            original, reference = traced(left, args, tuple, values) if given else original, None
            for prepare in layouts:
                trace = partial(traced, right, args, prepare)
                try:
                    port = trace(own | known)
                except UntraceableError as error:
                    errors.append(error)
                    continue
                reference = reference or Reference(original, weights)
                execution = Execution(port, trace, own, known, reference.has)
                attempts.append(_search(reference, execution, right, named))
                if attempts[-1].is_verified:
                    return attempts[-1]
    if not attempts:
        raise errors[-1]
    return max(attempts, key=lambda attempt: attempt.progress)


def _with_every_expert(left: Model, args: NamedChildren, weights: Mapping[str, Weight]) -> Traced:
    """Record the model, and draw each router anew until it uses all experts. No others have values."""
    rng = np.random.default_rng(2)
    for draws in range(_MAX_DRAWS, -1, -1):
        original = traced(left, args, tuple, {name: x.values for name, x in weights.items()})
        if not (draws and (routers := _narrow_routers(original))):
            break
        for weight in (weights[name] for name in routers):
            weight.values = random_like(weight.values, rng)
    return original


def _narrow_routers(original: Traced) -> set[str]:
    """The last matrix before each top-k that leaves out an expert, though it has choices to spare."""
    program, found = original.program, set()
    for node, chosen in original.routes.items():
        step = program.steps[original.blocks.position(node)]
        count = program.shapes[step.inputs[0]][-1] if step.name == "topk" else 0
        if len(np.unique(chosen)) < count <= chosen.size / 2:
            behind = program.ancestors([node])
            products = (program.steps[index] for index in original.blocks.operands)
            for last in [x for x in products if x.outputs[0] in behind][-1:]:
                fixed = program.ancestors(set(last.inputs) - original.blocks.live)
                found |= {name for at, name in original.weights.items() if at in fixed}
    return found


def _converted(given: Provenance, left: Model, weights: Mapping[str, Weight]) -> dict[str, Array]:
    """The right arrays that the converter ties to the left ones, with values that suit the random ones."""
    converter, sources = given.converter, given.sources
    if converter.original.framework == left.framework:
        known = converter.in_float64({name: weight.values for name, weight in weights.items()})
    else:
        rng = np.random.default_rng(1)
        known = {name: random_like(converter.original.values(name), rng) for name in sources}
        for name, array in converter.in_float64(known).items():
            if name in weights:
                weights[name].values = array
        sources = set(given.targets)
    if not known:
        raise UntraceableError("partial_weights raises on random values")
    for name in weights.keys() & sources:
        weights[name].is_spare = True
    return known


def _search(
    reference: Reference, execution: Execution, right: Model, named: NamePairing
) -> ExecutionPairing:
    shapes = (*reference.blocks.program.shapes, *execution.blocks.program.shapes)
    groups = sorted({size for shape in shapes for size in shape[:-1] if 1 < size <= _MAX_HEADS})
    taken = {weight: list(weight.taken) for weight in reference.weights}
    search = Search(execution, reference, right, {k.right_name: k for k in named.links}, groups)
    try:
        search.run()
    except Exception as error:  # an operator that rejects the unknown values
        raise UntraceableError(
            f"its operations cannot be run one by one ({error!r:.200})"
        ) from error
    left_over = [replace(weight) for weight in taken if weight.free and not weight.is_spare]
    for weight, before in taken.items():
        weight.taken, weight.rotary = before, None
    return ExecutionPairing(
        search.links,
        search.is_verified,
        search.is_verified and bool(reference.returns(execution.outputs)),
        execution.matched,
        (left_over, list(dict.fromkeys(search.unpaired))),
        execution.arrays.keys() - execution.reached,
        search.kept,
        list(dict.fromkeys(search.idle)),
        list(dict.fromkeys(search.unconfirmed)),
        [] if search.is_verified else search.doubtful or [],
        search.first_stop not in search.unpaired,
    )


def _is_real(array: Array) -> bool:
    return is_inexact(array) and array.dtype.kind != "c"
