"""Compares a kernel beyond its example: in partial blocks, and on strided inputs.

An example with round sizes and contiguous memory leaves a kernel's masks and strides idle. Several
changes are tried at once, since a right kernel passes them all, and one at a time only if that fails.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.pytrees import leaves
from parity._core.shapes import Axes, Layout, axes_by_length, cut_axes, with_layout
from parity._report import Report

_MIN_BLOCK = 16
_MAX_TAILS = 2  # of the long axes
_ADVICE = "If the kernel is meant for the example's shapes and strides alone, pass `explore=False`."


class Change(NamedTuple):
    """A variation. `undo` restores the shapes but not the values, which tests whether those stay valid."""

    name: str
    apply: Callable[[Inputs], Inputs]
    undo: Callable[[Inputs], Inputs] | None = None


def beyond_the_example(comparison: Comparison, example: Inputs) -> Comparison:
    """Returns the comparison on a variation that differs, or else the example's."""
    report, compared, runs, _ = comparison
    if not (report.ok and compared and runs and any(run.inspection.kernels for run in runs)):
        return comparison

    def attempt(inputs: Inputs) -> Comparison:
        options: Any = {"seed": runs[0].seed, "setups": comparison.setups, "accuracy": False}
        return compare_sides(runs[0].side, runs[1].side, inputs, accept=compared.accept, **options)

    axes = [] if compared.accept.only_at is not None else list(_free_axes(example))
    has_strides = any(x.side.framework == "torch" and x.inspection.kernels for x in runs)
    has_strides &= any(example.stored[p].ndim > 1 for p in example.variables or example.stored)
    uneven = [_resize(x, n, n * 3 // (2 if n < _MIN_BLOCK else 4)) for n, x in axes]
    odd = [(n, x) for at, (n, x) in enumerate(axes) if at < _MAX_TAILS or n < _MIN_BLOCK]
    tails = [_resize(x, n, n - 1) for n, x in odd]
    untried = [] if axes else ["other sizes"]
    for sizes, layout in (uneven, "gaps between rows"), (tails, "a strided last axis"):
        changes = [*sizes, *[_restride(layout)] * has_strides]  # type: ignore[arg-type]
        if len(changes) > 1 and attempt(_applied(changes, example)).report.ok:
            continue
        for change in changes:
            found = attempt(varied := change.apply(example))
            if _differs(found.report) and (
                not change.undo or attempt(change.undo(varied)).report.ok
            ):
                found.report.notes.insert(
                    0, f"The example agrees, but not with {change.name}. {_ADVICE}"
                )
                found.report.counterexample = varied.as_passed(varied.stored)
                return found
            untried += [] if found.report.ok else [change.name]
    if untried:
        report.untested.append(
            f"The kernel was not compared with {', nor with '.join(untried)}. If it takes such "
            "inputs, pass an example of them."
        )
    return comparison


def _differs(report: Report) -> bool:
    """An exception only says that the inputs were refused."""
    return any(
        x.kind in ("output", "gradient") or x.cause == "out_of_bounds" for x in report.findings
    ) and not any(x.kind == "exception" and x.cause != "out_of_bounds" for x in report.findings)


def _applied(changes: Sequence[Change], inputs: Inputs) -> Inputs:
    for change in changes:
        inputs = change.apply(inputs)
    return inputs


def _free_axes(example: Inputs) -> Iterator[tuple[int, Axes]]:
    """The axes whose lengths may fill a block, unless an argument seems to hold a length or offsets."""
    arguments = (leaves(x, path) for path, x in example.arguments_by_path.items())
    integers = {p: x for p, x in example.stored.items() if x.dtype.kind in "iu" and x.size}
    passed = {x for found in arguments for x in found.values() if isinstance(x, int)}
    passed |= {int(x.max()) for x in integers.values()}
    offsets = {p for p, x in integers.items() if x.ndim == 1 and (x[:-1] < x[1:]).all()}
    for length, axes in axes_by_length(example).items():
        is_round = length in (4, 8) or length % _MIN_BLOCK == 0
        if is_round and length not in passed and offsets.isdisjoint(path for path, _ in axes):
            yield length, axes


def _restride(layout: Layout) -> Change:
    """A table or an index is seldom strided, so it keeps its layout if there are variables."""
    return Change(layout, lambda x: with_layout(x, layout, x.variables or x.stored))


def _resize(axes: Axes, old: int, new: int) -> Change:
    def cut(inputs: Inputs, keep: Array) -> Inputs:
        inputs = cut_axes(inputs, axes, keep).inputs
        if len(set(keep)) == len(keep):
            return inputs
        moved = inputs.jittered(1 / 4, np.random.default_rng(0))  # repeated entries would tie
        return inputs.updated({path: moved.array(path) for path in inputs.variables})

    there, back = _by_halves(old, new), new - 1 - _by_halves(new, old)[::-1]
    return Change(
        f"axes of {new} in place of {old}", partial(cut, keep=there), partial(cut, keep=back)
    )


def _by_halves(old: int, new: int) -> Array:
    """Indices that resize each half of an axis alike, since a rotary table repeats its first half."""
    parts = 1 if old % 2 or new % 2 else 2
    return np.arange(old).reshape(parts, -1)[:, np.arange(new // parts) % (old // parts)].ravel()
