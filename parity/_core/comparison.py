"""Compares two sides: first their structure, then their values in float64, then their accuracy.

Gradients are compared under three seeded random cotangents, or one if the inputs and weights have over
8 million elements.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._core.accept import NOTHING, Accept, aligned, check_ignored, for_outputs, is_ignored
from parity._core.accuracy import check_accuracy
from parity._core.arrays import (
    FLOAT32,
    Array,
    grouped,
    is_float8,
    narrowest,
    precision_named,
    widened,
)
from parity._core.errors import SideError
from parity._core.findings import (
    mismatch_findings,
    shared_nan_findings,
    structure_findings,
)
from parity._core.heap import trim_heap
from parity._core.inputs import Inputs
from parity._core.limits import how_to_accept, report_precision
from parity._core.mathematics import ValueComparison
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run, Setup
from parity._core.side import Side
from parity._report import Origin, Report, Site

_GROUP_SIZE = 1 << 27  # gradient elements compared at a time, which take some 5 GB
_TF32_NOTE = (
    "float32 products were run at full precision. On an accelerator, convolutions in both frameworks "
    "and matrix products in JAX default to TF32 or lower, so your own runs may differ by about 1e-3."
)


class Comparison(NamedTuple):
    """A report and the runs behind it. `compared` is None if the results differ in structure.

    `zeros` are the left side's gradients that are 0, as `zero_gradients` gives them.
    """

    report: Report
    compared: ValueComparison | None = None
    runs: tuple[Run, Run] | None = None
    zeros: Mapping[KeyPath, Array] = {}

    @property
    def failures(self) -> list[Quantity]:
        """The quantities that differ. Without `compared`, the outputs whose shapes differ."""
        if self.compared is not None:
            return self.compared.failures
        if self.runs is None:
            return []
        ours, theirs = (run.results for run in self.runs)
        shared = [q for q in ours if q in theirs and q.kind != "layer"]
        return [q for q in shared if ours[q].shape != theirs[q].shape]

    @property
    def setups(self) -> list[Setup]:
        return [run.setup for run in self.runs or ()]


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
    setups: Sequence[Setup] = (),
) -> Comparison:
    """Run both sides and compare them. The mismatches in the report have no hints yet.

    Args:
        accuracy: Whether to also check each side's accuracy in the inputs' dtype.
        gradients: Whether to compare gradients. If not, accuracy is not checked either.
        frozen: The variables whose gradient either side may give as 0.
        setups: How the sides ran in an earlier comparison.
    """

    def compare_group(group: Collection[KeyPath]) -> Comparison:
        if inputs.size > _GROUP_SIZE / 8:
            trim_heap()
        report = Report(title=f"{left.name} against {right.name}")
        runs, varied = start_runs(
            [left, right], inputs, report, seed=seed, accept=accept, only=group, setups=setups
        )
        if not runs:
            return Comparison(report)
        pair = runs[0], runs[1]
        return compare_runs(
            pair, varied, report, accept=accept, accuracy=accuracy and gradients, frozen=frozen
        )

    sizes = {path: inputs.stored[path].size for path in reversed(inputs.variables) if gradients}
    *earlier, last = grouped(sizes, _GROUP_SIZE) or [[]]
    reports, zeros = [], dict[KeyPath, Array]()
    for group in earlier:
        comparison = compare_group(group)
        if comparison.report.verdict == "differ":
            comparison.report.notes.append(
                "The gradients were compared in groups, starting with the last. The comparison "
                "stopped at the first group that differs."
            )
            return comparison
        reports.append(comparison.report)
        zeros |= comparison.zeros
        del comparison
    comparison = compare_group(last)
    report = _merge_groups(comparison.report, reports[::-1])
    return comparison._replace(report=report, zeros={**comparison.zeros, **zeros})


def _merge_groups(report: Report, others: list[Report]) -> Report:
    """Add to `report` the entries of the other groups that it does not have yet."""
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
    setups: Sequence[Setup] = (),
) -> tuple[list[Run], Inputs]:
    """Run each side once. If any cannot be used, add a finding to `report` and return no runs.

    Args:
        only: The variables to differentiate. The default is all of them.

    Returns:
        The runs, and the inputs with only the variables that were differentiated.

    Raises:
        ValueError: If `accept` ignores a name that does not exist.
    """
    names = [path.name for path in (inputs.stored if inputs.has_weights else inputs.variables)]
    report.notes += [*inputs.notes, *accept.notes()]
    if any(side.accelerator() for side in sides):
        places = [f"{side.name} on {side.accelerator() or 'the CPU'}" for side in sides]
        report.notes += [f"Devices: {', '.join(places)}.", _TF32_NOTE]
    inputs = inputs.varying(p for p in inputs.variables if not is_ignored(p.name, accept.ignore))
    if inputs.variables and (numpy_sides := [side for side in sides if side.framework == "numpy"]):
        report.notes.append(
            f"{numpy_sides[0].name} has no gradients, so only its outputs were compared."
        )
        only = only if len(sides) - len(numpy_sides) > 1 else ()
    if only is not None:
        inputs = inputs.varying(filter(set(only).__contains__, inputs.variables))
    started, errors = {}, {}
    # XLA needs the most memory, so it runs while no other side's results are held.
    for index, side in sorted(enumerate(sides), key=lambda item: item[1].framework != "jax"):
        side.ignore, side.only_at = accept.ignore, accept.only_at
        side.widens_float8 = is_float8(accept.precision)
        try:
            started[index] = Run(side, inputs, seed, setups[index] if setups else None)
        except SideError as error:
            errors[index] = error
    if errors:
        _report_errors(sides, errors, report)
        return [], inputs
    runs = [started[index] for index in sorted(started)]
    check_ignored(accept, [*{n: None for side in sides for n in side.output_names}, *names])
    shapes = [array.shape for array in runs[0].outputs.values()]
    if accept.only_at is not None and all(aligned(accept.only_at, x) is None for x in shapes):
        raise ValueError(
            f"only_at has shape {list(accept.only_at.shape)}, which fits no output; their shapes are "
            + ", ".join(str(list(shape)) for shape in shapes[:10])
        )

    marked = frozenset(path for run in runs for path in run.inspection.non_differentiable)
    try:
        if marked:
            listed = ", ".join(sorted(path.name for path in marked))
            report.notes.append(
                f"No gradient was taken of {listed}: the code marks that as non-differentiable."
            )
            runs = [Run(replace(side, non_differentiable=marked), inputs, seed) for side in sides]
        report.findings += filter(None, (run.check_determinism() for run in runs))
    except SideError as error:
        report.findings.append(error.finding)
    for run in runs:
        if run.is_widened and run.inspection.is_compiled and not report.findings:
            side = replace(run.side, may_widen=False)
            at = _check_stand_in((side, side.eager()), inputs, report, seed, accept)
            report.judged_at = narrowest(*map(precision_named, (report.judged_at, at))).name
            report.notes.append(
                f"{run.name} is compiled, and compiled code cannot be widened. Its eager form was used "
                f"for the comparison, and the compiled code was checked against the eager at {at}."
                + ("" if report.conclusive else f" {how_to_accept(at)}")
            )
        if (both := run.side.on_device_and_host()) and not report.findings:
            at = _check_stand_in(both, inputs.at(FLOAT32), report, seed, accept)
            report.notes.append(
                f"{run.side.accelerator()} has no float64, so {run.name} was compared on the CPU. "
                f"Its results on the device were checked against the CPU's at {at}."
            )
    return [] if report.findings else runs, inputs


def _report_errors(sides: list[Side], errors: Mapping[int, SideError], report: Report) -> None:
    for index, error in sorted(errors.items()):
        if error.cannot_run_here:
            report.conclusive = False
            report.notes.append(
                f"{sides[index].name} needs a GPU, and was not run: {error.summary}"
            )
        else:
            report.findings.append(error.finding)
    sites = [(at in errors and errors[at].site) or Site(side=x.name) for at, x in enumerate(sides)]
    if is_backward := [error.is_in_backward for error in errors.values() if error.site]:
        left, right = (*sites, Site(side="finite differences"))[:2]
        direction: Any = "backward" if is_backward[0] else "forward"
        report.origin = Origin(direction=direction, left=left, right=right)


def _check_stand_in(
    sides: tuple[Side, Side], inputs: Inputs, report: Report, seed: int, accept: Accept
) -> str:
    """Compare code that cannot be widened with the form that stands in for it. Returns the precision."""
    allowed = for_outputs(accept, sides[0].output_names)
    found = compare_sides(*sides, inputs, seed=seed, accept=allowed, accuracy=False).report
    report.findings += [finding for finding in found.findings if finding.kind != "nan"]
    report.conclusive &= found.conclusive
    return found.judged_at


def compare_runs(
    pair: tuple[Run, Run],
    inputs: Inputs,
    report: Report,
    *,
    accept: Accept,
    accuracy: bool,
    frozen: Collection[str] = (),
) -> Comparison:
    """Compare two runs from `start_runs`, and fill in the report."""
    try:
        # The side that runs at higher precision must get the same rounded inputs.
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

    skipped = _zero_frozen_gradients((left, right), frozen, report)
    quantities = [
        q for q in left.results if q in right.results and q not in skipped and q.kind != "layer"
    ]
    compared = ValueComparison(left, right, quantities, accept)
    report.measurements += [
        worst.measurement(quantity.kind, quantity.path.name)
        for quantity, worst in compared.worst_elements.items()
    ]
    if not any(np.isfinite(widened(array)).any() for array in left.outputs.values()):
        report.conclusive = False
        report.notes.append("No output contains a finite number, so nothing was compared.")
    report_precision(compared, report, accept)
    report.notes += [
        f"{count} of the {left.results[quantity].size} values of {quantity.path.name} lie at a "
        "threshold of rounding, and fall on its other side."
        for quantity, count in compared.at_thresholds.items()
    ]
    if compared.failures:
        report.findings += mismatch_findings(compared)
    elif accuracy and report.conclusive:
        check_accuracy(compared, inputs, report, accept)
    report.findings += shared_nan_findings(compared)
    return Comparison(report, compared, (left, right), zero_gradients(left))


def zero_gradients(run: Run) -> dict[KeyPath, Array]:
    """The gradients that are 0 or, for a stack of matrices, which of the matrices' gradients are."""
    zeros: dict[KeyPath, Array] = {}
    for (kind, path), gradient in run.results.items():
        is_stack = gradient.ndim == 4  # with the cotangents' axis
        if kind == "gradient" and gradient.size and (is_stack or not gradient.flat[0]):
            rows = ~gradient.any((0, 2, 3) if is_stack else None)
            zeros |= {path: np.asarray(rows)} if rows.any() else {}
    return zeros


def _zero_frozen_gradients(
    pair: tuple[Run, Run], frozen: Collection[str], report: Report
) -> list[Quantity]:
    """The gradients of frozen parameters that either side gives as 0. These are not compared."""
    zero = []
    for path in (path for path in pair[0].inputs.variables if path.name in frozen):
        quantity = Quantity("gradient", path)
        if sides := [run.name for run in pair if not run.results[quantity].any()]:
            zero.append(quantity)
            outcome = f"its gradient is 0 in {' and '.join(sides)}"
        else:
            outcome = "neither side's code stops its gradient, so the optimizer must skip it"
        report.notes.append(f"{path.name} is frozen (requires_grad=False), and {outcome}.")
    return zero
