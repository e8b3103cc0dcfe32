"""Searches for inputs on which two functions disagree, and shrinks them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._backends import make_sides
from parity._checks.functions import compare_functions
from parity._core.accept import Accept, checked_accept
from parity._core.arrays import Array, widened
from parity._core.comparison import Comparison
from parity._core.inputs import Inputs, Strides
from parity._core.pytrees import KeyPath
from parity._core.side import Framework, Side
from parity._hints.functions import explain, with_exception_hints
from parity._isolation import isolated
from parity._report import Report
from twinspec.checks import check_integer

_MAX_SHRINKS = 300
_BLOCK_EDGES = (129, 17, 63, 33, 127, 65, 15, 31)
_MAX_GROWN = 1 << 20  # elements of all inputs

Mutation = Callable[[Array, np.random.Generator], Any]

# The simple kinds come first, so that the simplest explanation is the one found.
_MUTATIONS: dict[str, Mutation] = {
    "zeros": lambda x, rng: np.zeros_like(x),
    "some zeros": lambda x, rng: np.where(rng.random(x.shape) < 0.3, 0, x),
    "ties": lambda x, rng: np.ones_like(x),
    "whole numbers": lambda x, rng: rng.integers(-3, 4, x.shape),
    "halves": lambda x, rng: rng.integers(-12, 13, x.shape) / 2,
    "flipped signs": lambda x, rng: -x,
    "fresh values": lambda x, rng: rng.normal(size=x.shape),
    "large values": lambda x, rng: x * 10 ** rng.uniform(1, 3),
    "small values": lambda x, rng: x * 10 ** rng.uniform(-10, -2),
    "a large offset": lambda x, rng: x + 10 ** rng.uniform(2, 4),
    "one outlier": lambda x, rng: np.where(rng.random(x.shape) < 1.5 / max(x.size, 1), 1e4 * x, x),
    "huge values": lambda x, rng: x * 10 ** rng.uniform(4, 12),
}


class _Candidate(NamedTuple):
    """Inputs to try. The meaning of the function's arguments is unknown, so they may be invalid.

    Attributes:
        unclipped: The inputs before their integers were clipped. A failure must show in both.
        shapes_may_conflict: Whether other arrays may share the axis, or its length may be refused, so
            that an exception means nothing.
        control: The inputs with that axis shorter by one. If they raise too, its length is fixed.
    """

    inputs: Inputs
    unclipped: Inputs | None = None
    shapes_may_conflict: bool = False
    control: Inputs | None = None


def search(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    *example_args: Any,
    frameworks: tuple[Framework, Framework] = ("torch", "jax"),
    accept: Accept | None = None,
    trials: int = 80,
    seed: int = 0,
) -> Report:
    """Search for inputs on which two functions disagree.

    It runs `compare` on variations of the example: zeros, ties, very large and very small values,
    strided inputs, axes of size 1, and axes that are one shorter or longer than 16, 32, 64 and 128.
    The first failing inputs are then shrunk to smaller shapes and simpler values.

    Args:
        torch_fn: The first function, as for `compare`.
        jax_fn: The second function.
        *example_args: Valid arguments to start from. A `Constant` keeps its values. An integer array
            does too, except that it is clipped when an axis that it may index is shortened.
        frameworks: The frameworks of the two functions, each "torch", "jax" or "numpy".
        accept: Differences to allow.
        trials: The number of inputs to try. Inputs on which both functions raise are skipped.
        seed: The seed for the variations and the comparisons.

    Returns:
        The report for the smallest failing inputs that were found. Its `counterexample` holds them,
        ready for `compare` or `save_inputs`. If nothing fails, it is the report for the example.

    Examples:
        The gradient of `abs` at 0 is 0 in torch and 1 in JAX:

        >>> import jax, numpy as np, torch
        >>> from parity import search
        >>> search(torch.abs, jax.numpy.abs, np.linspace(1, 2, 4)).counterexample
        (array([0.]),)
    """
    check_integer("trials", trials, 1)
    check_integer("seed", seed)
    allowed = checked_accept(accept)
    if allowed.only_at is not None:
        raise ValueError(
            "search changes the shapes, so only_at cannot hold; mask the outputs yourself"
        )
    with isolated(torch_fn, jax_fn, args=example_args):
        sides = make_sides(torch_fn, jax_fn, frameworks)
        return _search(sides, Inputs.of(example_args, torch_fn), allowed, trials, seed)


def _search(
    sides: tuple[Side, Side], example: Inputs, allowed: Accept, trials: int, seed: int
) -> Report:
    def attempt(inputs: Inputs) -> Comparison:
        return compare_functions(sides, inputs, allowed, seed)

    def failure(candidate: _Candidate) -> str | None:
        failure_kind = _failure_kind(attempt(candidate.inputs).report)
        if failure_kind is None or (failure_kind == "exception" and candidate.shapes_may_conflict):
            return None
        if (
            failure_kind == "exception"
            and candidate.control
            and _failure_kind(attempt(candidate.control).report) == failure_kind
        ):
            return None
        is_confirmed = candidate.unclipped is None or _failure_kind(
            attempt(candidate.unclipped).report
        )
        return failure_kind if is_confirmed else None

    first = attempt(example).report
    if _both_raised(first):
        return with_exception_hints(first)
    candidates = itertools.islice(_candidates(example, seed), trials)
    for number, (kind, candidate) in enumerate(candidates, 1):
        if failure_kind := failure(candidate):
            inputs = _shrink(candidate.inputs, lambda smaller: failure(smaller) == failure_kind)
            report = explain(attempt(inputs))
            report.notes.append(
                f"These inputs were found at trial {number} ({kind}), and then shrunk."
            )
            report.counterexample = inputs.as_passed(inputs.stored)
            return report
    first.notes.append(f"No mismatch in {trials} trials.")
    return first


def _both_raised(report: Report) -> bool:
    return sum(finding.kind == "exception" for finding in report.findings) == 2


def _failure_kind(report: Report) -> str | None:
    """The kind of failure, which shrinking must preserve."""
    found = (finding for finding in report.findings if finding.kind != "nan")
    kinds = [one.cause if one.cause == "out_of_bounds" else one.kind for one in found]
    return None if not kinds or _both_raised(report) else kinds[0]


def _candidates(example: Inputs, seed: int) -> Iterator[tuple[str, _Candidate]]:
    rng = np.random.default_rng(seed)
    yield "the example itself", _Candidate(example)
    cuts = [
        cut(example, slice(1))._replace(
            control=cut(example, slice(-1)).inputs if size > 2 else None
        )
        for size, cut in _axes(example)
    ]
    layouts = itertools.chain(_strided(example), _resized(example, rng))
    for round_ in itertools.count():
        for kind, mutate in _MUTATIONS.items():
            # The first round changes every array. Later ones change only some, to keep the rest valid.
            chosen = [path for path in example.variables if round_ == 0 or rng.random() < 0.6]
            changed = {
                p: _cast_like(example.stored[p], mutate(widened(example.stored[p]), rng))
                for p in chosen
            }
            yield kind, _Candidate(example.updated(changed))
            if cuts:
                yield "an axis of size 1", cuts.pop(0)
            yield from itertools.islice(layouts, 1)


def _strided(example: Inputs) -> Iterator[tuple[str, _Candidate]]:
    for kind, is_transposed in (("transposed memory", True), ("gaps between rows", False)):
        strides = {}
        for path, array in example.stored.items():
            room = [*array.shape[:-1], *(size + 3 for size in array.shape[-1:])]
            sizes = array.shape if is_transposed else room[::-1]
            steps = [math.prod(sizes[:axis]) for axis in range(array.ndim)]
            if array.ndim > 1:
                ordered = tuple(steps if is_transposed else steps[::-1])
                strides[path] = Strides(array.shape, ordered, from_torch=False)
        if strides:
            yield kind, _Candidate(replace(example, strides=strides))


def _resized(example: Inputs, rng: np.random.Generator) -> Iterator[tuple[str, _Candidate]]:
    """Axes that end just before or after a kernel's block. Their new entries are near old ones."""
    for length, (size, cut) in itertools.product(_BLOCK_EDGES, _axes(example)):
        keep = (
            np.resize(np.arange(size), length) if length < size else rng.integers(size, size=length)
        )
        inputs = (candidate := cut(example, keep)).inputs
        if length != size and inputs.size <= max(_MAX_GROWN, example.size):
            moved = inputs.jittered(1 / 4, rng)
            grown = inputs.updated({path: moved.array(path) for path in inputs.variables})
            candidate = candidate if length < size else _Candidate(grown)
            yield f"an axis of size {length}", candidate._replace(shapes_may_conflict=True)


def _cast_like(original: Array, values: Any) -> Array:
    with np.errstate(over="ignore"):
        array = np.asarray(values).astype(original.dtype)
    return np.where(np.isfinite(array), array, original)


Cut = Callable[[Inputs, slice | Array], _Candidate]


def _axes(inputs: Inputs) -> list[tuple[int, Cut]]:
    """Each way to shorten the inputs, with the length of the axes that it shortens.

    The first ways shorten all axes of one length, and the rest only those at one position. Those are
    never separated, since a kernel that is given two batch sizes may write out of bounds.
    """
    axes = [
        (p, axis, size)
        for p, array in inputs.stored.items()
        for axis, size in enumerate(array.shape)
        if size > 1
    ]
    sizes = sorted({size for *_, size in axes}, reverse=True)
    groups = [[entry for entry in axes if entry[2] == size] for size in sizes]
    for entry in axes:
        if (aligned := [other for other in axes if other[1:] == entry[1:]]) not in groups:
            groups.append(aligned)

    def cutter(group: list[tuple[KeyPath, int, int]]) -> Cut:
        def cut(inputs: Inputs, keep: slice | Array) -> _Candidate:
            arrays = dict(inputs.stored)
            for path, axis, _ in group:
                arrays[path] = arrays[path][(slice(None),) * axis + (keep,)]
            old = group[0][2]
            new = len(np.arange(old)[keep])
            valid = {
                path: _clip_indices(array, inputs.stored[path], old, min(old, new))
                for path, array in arrays.items()
            }
            changed = any(valid[path] is not array for path, array in arrays.items())
            same_length = [entry for entry in axes if entry[2] == old]
            return _Candidate(
                inputs.updated(valid),
                inputs.updated(arrays) if changed else None,
                shapes_may_conflict=len(group) < len(same_length)
                and len({path for path, *_ in same_length}) > 1,
            )

        return cut

    return [(group[0][2], cutter(group)) for group in groups]


def _clip_indices(array: Array, unsliced: Array, old: int, new: int) -> Array:
    """Clip `array` for an axis of length `new`, if `unsliced` may be indices or lengths for `old`."""
    if array.dtype.kind not in "iu" or not array.size or int(unsliced.max()) > old:
        return array
    highest = new if int(unsliced.max()) == old else new - 1
    wide = array.astype(np.int64)
    valid = np.where(wide < -old, wide, wide.clip(-new, highest))  # a marker such as -100 stays
    return array if (valid == wide).all() else valid.astype(array.dtype)


def _shrink(inputs: Inputs, still_fails: Callable[[_Candidate], bool]) -> Inputs:
    """Greedily take simpler inputs that still fail, until there are none or the budget is spent."""
    budget = iter(range(_MAX_SHRINKS))
    while True:
        options = (smaller for _, smaller in zip(budget, _simpler(inputs), strict=False))
        smaller = next(filter(still_fails, options), None)
        if smaller is None:
            return inputs
        inputs = smaller.inputs


def _simpler(inputs: Inputs) -> Iterator[_Candidate]:
    for size, cut in _axes(inputs):
        yield cut(inputs, slice(size // 2))
        yield cut(inputs, slice(size // 2, None))
        if 2 < size <= 8:
            yield cut(inputs, slice(size - 1))
            yield cut(inputs, slice(1, None))
    for path in inputs.variables:
        array = inputs.stored[path]
        wide = widened(array)
        if np.isin(wide, (0, 1)).all():
            continue
        for values in (np.ones_like(wide), wide.round(), wide.round(1)):
            if not np.array_equal(simple := _cast_like(array, values), array, equal_nan=True):
                yield _Candidate(inputs.updated({path: simple}))
