"""Hints for code that assumes contiguous or symmetric inputs, or that is only approximate."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from parity._core.arrays import Array, max_abs, widened
from parity._core.errors import SideError
from parity._core.pytrees import KeyPath, map_leaves
from parity._core.runs import Run, inputs_for
from parity._core.side import Side
from parity._core.tolerance import distance
from parity._hints.hint import NO_HINT, Hint

_MAX_SOLVER_ERROR = 1e-2
_ROUNDING = 1e-9

# Repeats the check that failed with these sides, and says whether it then passes.
Passes = Callable[[list[Side]], bool]


def from_preconditions(runs: Sequence[Run], passes: Passes, relative_error: float) -> Hint:
    return _strides(runs, passes) or _symmetry(runs, passes) or _solver(runs, relative_error)


def _strides(runs: Sequence[Run], passes: Passes) -> Hint:
    contiguous = [replace(run.side, contiguous=True) for run in runs]
    if not (any(map(_depends_on_strides, runs)) and passes(contiguous)):
        return NO_HINT
    return Hint(
        "strides",
        "It passes when every tensor is contiguous, so the torch code likely assumes that an input "
        "or the upstream gradient is contiguous. The upstream gradient is not after `cat`, `transpose` "
        "or `sum`. Call `.contiguous()` before a kernel or a `view` reads it.",
    )


def _depends_on_strides(run: Run) -> bool:
    """A test that takes one evaluation, whereas repeating the whole check takes many."""
    if run.side.framework != "torch":
        return False
    inputs, contiguous = inputs_for(run.inputs, run.results), copy.copy(run)
    contiguous.side = replace(run.side, contiguous=True)
    with suppress(SideError):
        again = contiguous.evaluate(inputs)
        return any(
            max_abs(distance(array, again[quantity])) > _ROUNDING * max_abs(widened(array) * 1.0)
            for quantity, array in run.results.items()
        )
    return False


def _symmetry(runs: Sequence[Run], passes: Passes) -> Hint:
    inputs = runs[0].inputs
    symmetric = [path for path in inputs.variables if _is_symmetric(inputs.stored[path])]

    def symmetrise(path: KeyPath, leaf: Any) -> Any:
        return (leaf + leaf.swapaxes(-1, -2).conj()) / 2 if path in symmetric else leaf

    def on_symmetric(side: Side) -> Side:
        def fn(*args: Any, **options: Any) -> Any:
            rooted = zip(args, inputs.arguments_by_path, strict=True)
            return side.fn(*(map_leaves(symmetrise, arg, root) for arg, root in rooted), **options)

        return replace(side, fn=fn)

    if not (symmetric and passes([on_symmetric(run.side) for run in runs])):
        return NO_HINT
    name = symmetric[0].name
    return Hint(
        "symmetry",
        f"It passes once {name} is symmetrised, so the function likely reads one triangle of that "
        "symmetric matrix, as `eigh` and `cholesky` do. Its derivative is then valid only for symmetric "
        "perturbations. Check `lambda a: fn((a + a.mT) / 2)` instead.",
    )


def _is_symmetric(array: Array) -> bool:
    if array.ndim < 2 or not array.shape[-1] == array.shape[-2] > 1:
        return False
    wide = widened(array)
    return max_abs(wide - wide.swapaxes(-1, -2).conj()) <= 1e-6 * max_abs(wide)


def _solver(runs: Sequence[Run], relative_error: float) -> Hint:
    iterating = [run.name for run in runs if run.inspection.iterates]
    if not (iterating and 0 < relative_error < _MAX_SOLVER_ERROR):
        return NO_HINT
    rtol = 10 ** np.ceil(np.log10(3 * relative_error))
    return Hint(
        "solver",
        f"{iterating[0]} loops until a condition on its values is met, and the relative error is "
        f"{relative_error:.0e}: likely an iterative solver's tolerance. Tighten that tolerance for "
        f"the check, or pass `accept=parity.Accept(rtol={rtol:g})`.",
    )
