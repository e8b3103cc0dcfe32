"""Compares two sides: their structure, their mathematics, then their accuracy."""

from typing import NamedTuple

import numpy as np

from parity._core.accuracy import find_inaccuracies, precision_finding
from parity._core.arrays import FLOAT64, is_inexact, narrowest, widened
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.mathematics import Judgement, judge
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.side import Side
from parity._report import Finding, Report, at_element


class Comparison(NamedTuple):
    """A report with the runs behind it. These are None if the results could not be lined up."""

    report: Report
    pair: tuple[Run, Run] | None = None
    judgement: Judgement | None = None


def compare_sides(
    left: Side, right: Side, inputs: Inputs, *, seed: int, accuracy: bool = True
) -> Comparison:
    """Run both sides and ask both questions. The mismatches come without hints."""
    report = Report(title=f"{left.name} against {right.name}")
    with preserve_rng():
        try:
            if pair := _run_both(left, right, inputs, seed, report):
                return Comparison(report, pair, _examine(pair, inputs, report, accuracy=accuracy))
        except SideError as error:
            report.findings.append(error.finding)
    return Comparison(report)


def _run_both(
    left: Side, right: Side, inputs: Inputs, seed: int, report: Report
) -> tuple[Run, Run] | None:
    """Run both sides, or report why their results cannot be compared."""
    runs = []
    for side in (left, right):
        try:
            runs.append(Run(side, inputs, seed))
        except SideError as error:
            report.findings.append(error.finding)
    if report.findings:
        return None
    common = narrowest(*(run.inputs.precision for run in runs))
    if common != FLOAT64:  # the wider side must see the same rounded numbers
        runs = [
            w if w.inputs.precision == common else Run(w.side, inputs.at(common), seed)
            for w in runs
        ]
    first, second = runs
    report.findings += filter(None, (run.self_disagreement() for run in runs))
    report.findings = report.findings or _structure_findings(first, second)
    return None if report.findings else (first, second)


def _examine(pair: tuple[Run, Run], inputs: Inputs, report: Report, *, accuracy: bool) -> Judgement:
    """Ask both questions of two sides whose results line up, and fill in the report."""
    judgement = judge(*pair)
    report.judged_at = judgement.precision.name
    if judgement.precision != FLOAT64:
        report.notes += [
            note for side in pair for note in side.precision_notes(judgement.precision)
        ]
    report.measurements += [
        gap.measurement(quantity.kind, quantity.path.name)
        for quantity, gap in judgement.gaps.items()
    ]
    report.conclusive = any(np.isfinite(widened(array)).any() for array in pair[0].outputs.values())
    if not report.conclusive:
        report.notes.append("No output holds a finite number.")

    if judgement.failures:
        report.findings += [_mismatch(pair, q, judgement) for q in judgement.failures]
    elif accuracy:
        try:
            narrow = inputs.precision != FLOAT64
            culprits = find_inaccuracies(*pair, inputs) if narrow else judgement.unstable
            report.findings += [
                precision_finding(quantity, run, gap, inputs.precision)
                for quantity, (run, gap) in culprits.items()
            ]
        except SideError as error:
            side = error.finding.where
            report.notes.append(f"Accuracy at {inputs.precision} is unknown: {side} raised {error}")
    report.findings += _shared_nans(*pair)
    return judgement


def _structure_findings(left: Run, right: Run) -> list[Finding]:
    def describe(run: Run, path: KeyPath) -> str:
        array = run.outputs.get(path)
        if array is None:
            return "no array here"
        return f"{'complex, ' if array.dtype.kind == 'c' else ''}shape {list(array.shape)}"

    findings = []
    for path in left.outputs | right.outputs:
        ours, theirs = describe(left, path), describe(right, path)
        if ours != theirs:
            message = f"{left.name} has {ours}, {right.name} has {theirs}"
            findings.append(Finding(kind="structure", where=path.name, message=message))
    return findings


def _mismatch(pair: tuple[Run, Run], quantity: Quantity, judgement: Judgement) -> Finding:
    gap = judgement.gaps[quantity]
    values = ", ".join(f"{w.name} gives {widened(w.results[quantity])[gap.at]:.12g}" for w in pair)
    index = quantity.element(gap.at)
    return Finding(
        kind=quantity.kind,
        where=quantity.path.name,
        message=at_element(index) + values,
        error=gap.error,
        tolerance=gap.tolerance,
        index=index,
    )


def _shared_nans(left: Run, right: Run) -> list[Finding]:
    findings = []
    for quantity, values in left.results.items():
        if (
            is_inexact(values)
            and (shared := np.isnan(values) & np.isnan(right.results[quantity])).any()
        ):
            index = quantity.element(tuple(np.argwhere(shared)[0].tolist()))
            message = f"both sides have NaN in {shared.mean():.1%} of this {quantity.kind}"
            findings.append(
                Finding(
                    kind="nan", where=quantity.path.name, message=message, error=0.0, index=index
                )
            )
    return findings
