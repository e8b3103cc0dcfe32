"""Searches for inputs on which two functions disagree, and shrinks them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity._backends import make_sides
from parity._checks.functions import compare_functions
from parity._core.accept import Accept, checked_accept
from parity._core.arrays import Array, widened
from parity._core.comparison import Comparison
from parity._core.inputs import Inputs
from parity._core.shapes import Candidate, axes_of, resized, strided
from parity._core.side import Framework, Side
from parity._hints.functions import explain, with_exception_hints
from parity._isolation import isolated
from parity._report import Report
from twinspec.checks import check_integer

_MAX_SHRINKS = 300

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
        trials: The number of inputs to try, and then up to half as many with other strides and block
            sizes, in turns. Inputs on which both functions raise are skipped.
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

    def failure(candidate: Candidate) -> str | None:
        failure_kind = _failure_kind(attempt(candidate.inputs).report)
        if failure_kind is None or (failure_kind == "exception" and candidate.shapes_may_conflict):
            return None
        if failure_kind == "precision" and not candidate.judges_accuracy:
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
    values = itertools.islice(_candidates(example, seed), trials)
    layouts = itertools.chain(strided(example), resized(example, np.random.default_rng(seed)))
    turns = itertools.zip_longest(values, itertools.islice(layouts, trials // 2))
    candidates = filter(None, itertools.chain.from_iterable(turns))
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


def _candidates(example: Inputs, seed: int) -> Iterator[tuple[str, Candidate]]:
    rng = np.random.default_rng(seed)
    yield "the example itself", Candidate(example)
    cuts = [
        cut(example, slice(1))._replace(
            control=cut(example, slice(-1)).inputs if size > 2 else None
        )
        for size, cut in axes_of(example)
    ]
    for round_ in itertools.count():
        for kind, mutate in _MUTATIONS.items():
            # The first round changes every array. Later ones change only some, to keep the rest valid.
            chosen = [path for path in example.variables if round_ == 0 or rng.random() < 0.6]
            changed = {
                p: _cast_like(example.stored[p], mutate(widened(example.stored[p]), rng))
                for p in chosen
            }
            yield kind, Candidate(example.updated(changed))
            if cuts:
                yield "an axis of size 1", cuts.pop(0)


def _cast_like(original: Array, values: Any) -> Array:
    with np.errstate(over="ignore"):
        array = np.asarray(values).astype(original.dtype)
    return np.where(np.isfinite(array), array, original)


def _shrink(inputs: Inputs, still_fails: Callable[[Candidate], bool]) -> Inputs:
    """Greedily take simpler inputs that still fail, until there are none or the budget is spent."""
    budget = iter(range(_MAX_SHRINKS))
    while True:
        options = (smaller for _, smaller in zip(budget, _simpler(inputs), strict=False))
        smaller = next(filter(still_fails, options), None)
        if smaller is None:
            return inputs
        inputs = smaller.inputs


def _simpler(inputs: Inputs) -> Iterator[Candidate]:
    for size, cut in axes_of(inputs):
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
                yield Candidate(inputs.updated({path: simple}))
