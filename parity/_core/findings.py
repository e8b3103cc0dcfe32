"""Turns the differences between two runs into findings."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from parity._core.arrays import FLOAT32, Array, is_inexact, widened
from parity._core.errors import SideError
from parity._core.extent import extent_of
from parity._core.kernels import is_unwritten
from parity._core.mathematics import ValueComparison
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, inputs_for
from parity._core.side import UNCHANGED
from parity._core.tolerance import distance, strict_comparison
from parity._report import Finding, at_element

_MAX_DESCRIBED = 1 << 24  # elements; more would take gigabytes of temporaries


def structure_findings(left: Run, right: Run) -> list[Finding]:
    def describe(array: Array | None) -> str:
        if array is None:
            return "no array here"
        return f"{'complex, ' if array.dtype.kind == 'c' else ''}shape {list(array.shape)}"

    findings = []
    outputs = left.outputs, right.outputs
    for path in outputs[0] | outputs[1]:
        ours, theirs = (describe(arrays.get(path)) for arrays in outputs)
        if ours != theirs:
            message = f"{left.name} has {ours}, {right.name} has {theirs}"
            findings.append(Finding(kind="structure", where=path.name, message=message))
    return findings


def mismatch_findings(compared: ValueComparison) -> Iterator[Finding]:
    """One finding for each failure, with values that the user can reproduce."""
    left, right = compared.pair
    sum_gradients = [_sum_gradients(run, compared) for run in compared.pair]
    for quantity in compared.failures:
        error, tolerance, at = compared.worst_elements[quantity]
        values = [widened(run.results[quantity][at]) for run in compared.pair]
        message = f"{left.name} gives {values[0]:.12g}, {right.name} gives {values[1]:.12g}"
        if quantity.kind == "gradient":
            ours, theirs = (gradients.get(quantity, 0.0) for gradients in sum_gradients)
            if abs(ours - theirs) > tolerance or np.isnan(ours) != np.isnan(theirs):
                message = f"{left.name} gives {ours:.12g}, {right.name} gives {theirs:.12g}"
                message += " for the sum of the outputs"
                error = abs(ours - theirs) if np.isfinite(error) else error
            else:
                relative = error / max(map(abs, values)) if np.isfinite(error) else 1.0
                message = (
                    f"the relative difference is {relative:.2g} under a random upstream gradient, "
                    "although the gradients of the sum of the outputs agree"
                )
        index = quantity.element(at)
        if quantity in compared.misfits:
            message += f"; {compared.misfits[quantity]}"
        elif left.results[quantity].size <= _MAX_DESCRIBED:
            failing = distance(*compared.values(quantity)) > compared.allowed(quantity)
            message += extent_of(
                np.asarray(failing.any(0)) if quantity.kind == "gradient" else failing
            )
        unwritten = [run.name for run in compared.pair if is_unwritten(run.results[quantity][at])]
        yield Finding(
            hint=_never_written(unwritten[0]) if unwritten else "",
            cause="unwritten" if unwritten else "",
            kind="gradient" if quantity.kind == "gradient" else "output",
            where=quantity.path.name,
            message=at_element(index) + message,
            error=float(error),
            tolerance=tolerance,
            index=index,
        )


def unwritten_findings(run: Run) -> Iterator[Finding]:
    """For a check of one side, in which a NaN is otherwise taken for the function's value."""
    for path, array in run.outputs.items():
        if (unwritten := is_unwritten(array)).any():
            yield Finding(
                kind="output",
                where=path.name,
                message=f"it holds memory that was never written{extent_of(unwritten)}",
                hint=_never_written(run.name),
                cause="unwritten",
            )


def _never_written(name: str) -> str:
    return (
        f"The NaN in {name} comes from a tensor of `torch.empty` that was not wholly written. Likely "
        "a grid or a loop that rounds down, a mask that is too tight, or a sum that needs `torch.zeros`."
    )


def _sum_gradients(run: Run, compared: ValueComparison) -> dict[Quantity, complex]:
    """The worst element of each failing gradient, as `output.sum().backward()` would give it."""

    def ones(outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
        return [{path: run.side.masked(np.ones_like(widened(x))) for path, x in outputs.items()}]

    failing = [quantity for quantity in compared.failures if quantity.kind == "gradient"]
    with suppress(SideError):
        results = run.evaluate(inputs_for(run.inputs, failing), cotangents=ones) if failing else {}
        return {
            q: widened(results[q][0][compared.worst_elements[q].at[1:]]).item() for q in failing
        }
    return {}


def shared_nan_findings(compared: ValueComparison) -> list[Finding]:
    findings = []
    for quantity in compared.worst_elements:
        ours, theirs = compared.values(quantity)
        if is_inexact(ours) and (shared := np.isnan(ours) & np.isnan(theirs)).any():
            index = quantity.element(tuple(np.argwhere(shared)[0].tolist()))
            message = f"both sides have NaN in {shared.mean():.1%} of this {quantity.kind}"
            findings.append(
                Finding(
                    kind="nan", where=quantity.path.name, message=message, error=0.0, index=index
                )
            )
    return findings


def rounding_residual_findings(compared: ValueComparison) -> list[Finding]:
    """An output such as `x - x.bfloat16()` is 0 once widened, so it is compared as written."""
    residuals = [
        quantity
        for quantity in compared.worst_elements
        if quantity.kind == "output" and not any(map(np.any, compared.values(quantity)))
    ]
    if not (residuals and all(run.casts for run in compared.pair)):
        return []
    left, right = (
        run.evaluate(run.inputs, gradients=False, mode=UNCHANGED) for run in compared.pair
    )
    worst_elements = {
        quantity: strict_comparison(left[quantity], right[quantity], FLOAT32)
        for quantity in residuals
    }
    return [
        Finding(
            kind="output",
            where=quantity.path.name,
            message=f"{at_element(worst.at)}both sides give a pure rounding error, but not the same one",
            error=worst.error,
            tolerance=worst.tolerance,
            index=worst.at,
        )
        for quantity, worst in worst_elements.items()
        if worst.exceeded and np.any(left[quantity]) and np.any(right[quantity])
    ]
