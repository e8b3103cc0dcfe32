"""Compares two sides: their structure, their mathematics, then their accuracy."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity._core.accept import NOTHING, Accept, check_ignored, is_ignored
from parity._core.accuracy import find_inaccuracies, precision_findings
from parity._core.arrays import (
    narrowest,
    precision_named,
    widened,
)
from parity._core.findings import (
    mismatch_findings,
    rounding_residual_findings,
    shared_nan_findings,
    structure_findings,
)
from parity._core.heap import trim_heap
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.limits import report_precision
from parity._core.mathematics import Judgement
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, SideError
from parity._core.side import Side
from parity._report import Report

_GROUP_SIZE = 1 << 24
_FULL_PRECISION = (
    "float32 products were run at full precision. On an accelerator, JAX's and torch's convolutions, "
    "and JAX's matrix products, default to TF32 or less, so your own runs may differ by about 1e-3."
)


class Comparison(NamedTuple):
    """A report with the runs behind it. There is no judgement if their results do not line up."""

    report: Report
    judgement: Judgement | None = None
    runs: tuple[Run, Run] | None = None

    @property
    def failures(self) -> list[Quantity]:
        """Without a judgement, the outputs that both sides have, but in other shapes."""
        if self.judgement is not None or self.runs is None:
            return self.judgement.failures if self.judgement else []
        ours, theirs = (run.results for run in self.runs)
        return [q for q in ours if q in theirs and ours[q].shape != theirs[q].shape]


def compare_sides(
    left: Side,
    right: Side,
    inputs: Inputs,
    *,
    seed: int,
    accept: Accept = NOTHING,
    accuracy: bool = True,
    gradients: bool = True,
    frozen: Collection[str] = (),
) -> Comparison:
    """Run both sides and ask both questions. The mismatches come without hints.

    Args:
        accuracy: Whether to ask the second question.
        gradients: Without them, the second question is not asked either.
        frozen: The variables whose gradient either side may give as 0.
    """

    def compare_group(group: Collection[KeyPath]) -> Comparison:
        if sum(array.size for array in inputs.stored.values()) > _GROUP_SIZE:
            trim_heap()
        report = Report(title=f"{left.name} against {right.name}")
        runs, varied = start_runs(
            [left, right], inputs, report, seed=seed, accept=accept, only=group
        )
        if not runs:
            return Comparison(report)
        pair, ask = (runs[0], runs[1]), accuracy and gradients
        return compare_runs(pair, varied, report, accept=accept, accuracy=ask, frozen=frozen)

    *earlier, last = _groups(inputs) if gradients else [[]]
    reports = []
    with preserve_rng():
        for group in earlier:
            comparison = compare_group(group)
            if comparison.report.verdict == "differ":
                comparison.report.notes.append(
                    "The gradients were compared in groups, from the last, up to one that differs."
                )
                return comparison
            reports.append(comparison.report)
            del comparison
        comparison = compare_group(last)
    return comparison._replace(report=_joined(comparison.report, reports[::-1]))


def _groups(inputs: Inputs) -> list[list[KeyPath]]:
    """The variables, a bounded number of elements at a time, since each is held six times over."""
    groups: list[list[KeyPath]] = [[]]
    size = 0
    for path in reversed(inputs.variables):
        size += inputs.stored[path].size
        if size > _GROUP_SIZE and groups[-1]:
            groups.append([])
            size = inputs.stored[path].size
        groups[-1].append(path)
    return groups


def _joined(report: Report, others: list[Report]) -> Report:
    """`report`, with what the other groups add to the outputs that they all have."""
    for other in others:
        known = {(entry.kind, entry.where) for entry in report.measurements}
        report.measurements += [m for m in other.measurements if (m.kind, m.where) not in known]
        known = {(entry.kind, entry.where) for entry in report.findings}
        report.findings += [f for f in other.findings if (f.kind, f.where) not in known]
        report.notes += [note for note in other.notes if note not in report.notes]
        report.judged_at = narrowest(
            *map(precision_named, (report.judged_at, other.judged_at))
        ).name
        report.conclusive &= other.conclusive
    return report


def start_runs(
    sides: list[Side],
    inputs: Inputs,
    report: Report,
    *,
    seed: int,
    accept: Accept,
    only: Collection[KeyPath] | None = None,
) -> tuple[list[Run], Inputs]:
    """A run of each side, or none if `report` says why not; and the inputs that they vary.

    Args:
        only: The variables to differentiate, if not all.

    Raises:
        ValueError: If `accept` ignores something that is not there.
    """
    names = [path.name for path in inputs.variables]
    report.notes += [*inputs.notes, *accept.notes()]
    if any(side.may_use_tf32() for side in sides):
        report.notes.append(_FULL_PRECISION)
    inputs = inputs.varying(p for p in inputs.variables if not is_ignored(p.name, accept.ignore))
    if inputs.variables and (plain := [side for side in sides if side.framework == "numpy"]):
        report.notes.append(f"{plain[0].name} has no gradients, so only its outputs were compared.")
        only = only if len(sides) - len(plain) > 1 else ()
    if only is not None:
        inputs = inputs.varying(filter(set(only).__contains__, inputs.variables))
    runs = []
    for side in sides:
        side.ignore = accept.ignore
        try:
            runs.append(Run(side, inputs, seed))
        except SideError as error:
            report.findings.append(error.finding)
    if len(runs) < len(sides):
        return [], inputs
    check_ignored(accept, [*{n: None for side in sides for n in side.output_names}, *names])

    marked = frozenset(path for run in runs for path in run.inspection.non_differentiable)
    try:
        if marked:
            listed = ", ".join(sorted(path.name for path in marked))
            report.notes.append(f"No gradient was taken of {listed}: marked non-differentiable.")
            runs = [Run(replace(side, non_differentiable=marked), inputs, seed) for side in sides]
        report.findings += filter(None, (run.self_disagreement() for run in runs))
    except SideError as error:
        report.findings.append(error.finding)
    for run in runs:
        if run.is_widened and run.inspection.is_compiled and not report.findings:
            _compare_with_eager(run, inputs, report, accept)
    return [] if report.findings else runs, inputs


def _compare_with_eager(run: Run, inputs: Inputs, report: Report, accept: Accept) -> None:
    """Compiled code cannot be widened. Its eager form is, so the two are compared as written."""
    side = replace(run.side, may_widen=False)
    own = [name for name in side.output_names if is_ignored(name, accept.ignore)]
    allowed = replace(accept, ignore=own)
    found = compare_sides(
        side, side.eager(), inputs, seed=run.seed, accept=allowed, accuracy=False
    ).report
    report.findings += [finding for finding in found.findings if finding.kind != "nan"]
    report.judged_at = narrowest(*map(precision_named, (report.judged_at, found.judged_at))).name
    report.conclusive &= found.conclusive
    report.notes.append(
        f"{run.name} is compiled, which cannot be widened. It was widened in eager mode, and the "
        f"compiled code compared with that at {found.judged_at}."
        + ("" if found.conclusive else f' To allow that, accept the precision "{found.judged_at}".')
    )


def compare_runs(
    pair: tuple[Run, Run],
    inputs: Inputs,
    report: Report,
    *,
    accept: Accept,
    accuracy: bool,
    frozen: Collection[str] = (),
) -> Comparison:
    """Ask both questions of two runs from `start_runs`, and fill in the report."""
    try:
        # The wider side must see the same rounded numbers.
        common = narrowest(*(run.inputs.precision for run in pair))
        left, right = (
            run if run.inputs.precision == common else Run(run.side, inputs.at(common), run.seed)
            for run in pair
        )
    except SideError as error:
        report.findings.append(error.finding)
        return Comparison(report)
    if findings := structure_findings(left, right):
        report.findings += findings
        return Comparison(report, runs=(left, right))

    held_still = _held_still((left, right), frozen, report)
    quantities = [q for q in left.results if q in right.results and q not in held_still]
    judgement = Judgement(left, right, quantities, accept)
    report.measurements += [
        gap.measurement(quantity.kind, quantity.path.name)
        for quantity, gap in judgement.gaps.items()
    ]
    if not any(np.isfinite(widened(array)).any() for array in left.outputs.values()):
        report.conclusive = False
        report.notes.append("There is no output with a finite number to compare.")
    report_precision(judgement, report, accept)
    if judgement.failures:
        report.findings += mismatch_findings(judgement)
    elif accuracy and report.conclusive:
        _examine_accuracy(judgement, inputs, report, accept)
    report.findings += shared_nan_findings(judgement)
    return Comparison(report, judgement, (left, right))


def _held_still(pair: tuple[Run, Run], frozen: Collection[str], report: Report) -> list[Quantity]:
    """The gradients of frozen parameters that a side gives as 0."""
    held = []
    for path in (path for path in pair[0].inputs.variables if path.name in frozen):
        quantity = Quantity("gradient", path)
        if still := [run.name for run in pair if not run.results[quantity].any()]:
            held.append(quantity)
            outcome = f"{' and '.join(still)} holds it still: its gradient there is 0"
        else:
            outcome = "neither side's code stops its gradient, so the optimizer must leave it out"
        report.notes.append(f"{path.name} is frozen (requires_grad=False), and {outcome}.")
    return held


def _examine_accuracy(judgement: Judgement, inputs: Inputs, report: Report, accept: Accept) -> None:
    is_wide = inputs.precision == judgement.precision and accept.precision is None
    culprits = dict(judgement.unstable) if is_wide else {}
    try:
        report.findings += rounding_residual_findings(judgement)
        culprits |= find_inaccuracies(judgement.pair, inputs, judgement.gaps, accept)
    except SideError as error:
        side = error.finding.where
        report.notes.append(
            f"Accuracy at {inputs.precision} is unknown: {side} raised {error.summary}"
        )
    report.findings += precision_findings(culprits, inputs)
