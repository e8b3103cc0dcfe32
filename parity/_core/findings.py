"""Turns the differences between two runs into findings."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from parity._core.arrays import FLOAT32, Array, is_inexact, widened
from parity._core.mathematics import Judgement
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError, inputs_for
from parity._core.side import UNCHANGED
from parity._core.tolerance import strict_gap
from parity._report import Finding, at_element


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


def mismatch_findings(judgement: Judgement) -> Iterator[Finding]:
    """One finding for each failure, in numbers that the user can reproduce."""
    left, right = judgement.pair
    of_the_sum = [_gradients_of_the_sum(run, judgement) for run in judgement.pair]
    for quantity in judgement.failures:
        error, tolerance, at = judgement.gaps[quantity]
        values = [widened(run.results[quantity][at]) for run in judgement.pair]
        message = f"{left.name} gives {values[0]:.12g}, {right.name} gives {values[1]:.12g}"
        if quantity.kind == "gradient":
            ours, theirs = (gradients.get(quantity, 0.0) for gradients in of_the_sum)
            if abs(ours - theirs) > tolerance or np.isnan(ours) != np.isnan(theirs):
                message = f"{left.name} gives {ours:.12g}, {right.name} gives {theirs:.12g}"
                message += " for the sum of the outputs"
                error = abs(ours - theirs) if np.isfinite(error) else error
            else:
                share = error / max(map(abs, values)) if np.isfinite(error) else 1.0
                message = (
                    f"the two differ by {share:.2g} of their size under a random upstream gradient, "
                    "though not for the plain sum of the outputs"
                )
        index = quantity.element(at)
        yield Finding(
            kind=quantity.kind,
            where=quantity.path.name,
            message=at_element(index) + message,
            error=float(error),
            tolerance=tolerance,
            index=index,
        )


def _gradients_of_the_sum(run: Run, judgement: Judgement) -> dict[Quantity, complex]:
    """The worst element of each failing gradient, as `output.sum().backward()` would give it."""

    def ones(outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
        return [{path: np.ones_like(widened(array)) for path, array in outputs.items()}]

    failing = [quantity for quantity in judgement.failures if quantity.kind == "gradient"]
    with suppress(SideError):
        results = run.evaluate(inputs_for(run.inputs, failing), cotangents=ones) if failing else {}
        return {q: widened(results[q][0][judgement.gaps[q].at[1:]]).item() for q in failing}
    return {}


def shared_nan_findings(judgement: Judgement) -> list[Finding]:
    findings = []
    for quantity in judgement.gaps:
        ours, theirs = judgement.values(quantity)
        if is_inexact(ours) and (shared := np.isnan(ours) & np.isnan(theirs)).any():
            index = quantity.element(tuple(np.argwhere(shared)[0].tolist()))
            message = f"both sides have NaN in {shared.mean():.1%} of this {quantity.kind}"
            findings.append(
                Finding(
                    kind="nan", where=quantity.path.name, message=message, error=0.0, index=index
                )
            )
    return findings


def rounding_residual_findings(judgement: Judgement) -> list[Finding]:
    """An output such as `x - x.bfloat16()` is 0 once widened, so it is compared as written."""
    erased = [
        quantity
        for quantity in judgement.gaps
        if quantity.kind == "output" and not any(map(np.any, judgement.values(quantity)))
    ]
    if not (erased and all(run.casts for run in judgement.pair)):
        return []
    left, right = (
        run.evaluate(run.inputs, gradients=False, mode=UNCHANGED) for run in judgement.pair
    )
    gaps = {quantity: strict_gap(left[quantity], right[quantity], FLOAT32) for quantity in erased}
    return [
        Finding(
            kind="output",
            where=quantity.path.name,
            message=f"{at_element(gap.at)}this is rounding error on both sides, but not the same",
            error=gap.error,
            tolerance=gap.tolerance,
            index=gap.at,
        )
        for quantity, gap in gaps.items()
        if gap.exceeded and np.any(left[quantity]) and np.any(right[quantity])
    ]
