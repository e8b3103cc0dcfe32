"""Turns the comparisons of two optimizers' trajectories into one report, step by step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity._core.accuracy import LOSES_DIGITS
from parity._core.comparison import Comparison
from parity._core.mathematics import ValueComparison
from parity._core.tolerance import WorstElement, distance, worst_element
from parity._core.training_loop import Plan
from parity._report import Finding, Measurement, Report, merge_reports

_DTYPE_HINT = (
    "The optimizers agree in float64 but not in the parameters' dtype. Likely a setting that depends "
    "on the dtype, such as a default epsilon, or optimizer state that is kept in too low a precision."
)


class Trajectory(NamedTuple):
    """One parameter's worst element after each step, for one scale of gradients."""

    name: str
    magnitude: float
    leaf: int
    worst_elements: list[WorstElement]

    @property
    def first_failure(self) -> int:
        return next(row for row, worst in enumerate(self.worst_elements) if worst.exceeded)


def summarise(
    comparisons: Mapping[float, Comparison], names: Mapping[int, str], plan: Plan
) -> tuple[Report, list[Trajectory]]:
    """The report, and the failing trajectories, earliest first. `names` has the compared leaves."""

    def worst_measurement(where: str, worst_elements: Iterable[WorstElement]) -> Measurement:
        return max(
            (worst.measurement("output", where) for worst in worst_elements), key=lambda m: m.excess
        )

    reports = [comparison.report for comparison in comparisons.values()]
    report = merge_reports(reports[0].title, reports)
    trajectories: list[Trajectory] = []
    report.findings = []
    for magnitude, (one, compared, *_) in comparisons.items():
        assert compared is not None
        trajectories += _trajectories(compared, magnitude, names)
        report.findings += _other_findings(one.findings, magnitude, names)
    report.measurements = [worst_measurement(t.name, t.worst_elements) for t in trajectories]
    by_step = zip(plan.steps, *(t.worst_elements for t in trajectories), strict=True)
    report.steps = [worst_measurement(f"step {step + 1}", row) for step, *row in by_step]
    failed = [t for t in trajectories if any(worst.exceeded for worst in t.worst_elements)]
    failed.sort(key=lambda trajectory: trajectory.first_failure)
    if failed:
        report.first_step = int(plan.steps[failed[0].first_failure]) + 1
        report.findings = [_first_difference(trajectory, plan) for trajectory in failed]
    return report, failed


def _trajectories(
    compared: ValueComparison, magnitude: float, names: Mapping[int, str]
) -> Iterator[Trajectory]:
    for (leaf, name), quantity in zip(names.items(), compared.worst_elements, strict=True):
        error, allowed = distance(*compared.values(quantity)), compared.allowed(quantity)
        worst_elements = [
            worst_element(np.asarray(e), np.asarray(a)) for e, a in zip(error, allowed, strict=True)
        ]
        yield Trajectory(_label(name, magnitude), magnitude, leaf, worst_elements)


def _other_findings(
    findings: Sequence[Finding], magnitude: float, names: Mapping[int, str]
) -> Iterator[Finding]:
    by_output = {f"output[{leaf}]": _label(name, magnitude) for leaf, name in names.items()}
    for finding in findings:
        named = replace(finding, where=by_output.get(finding.where, finding.where))
        if finding.kind == "nan":
            yield named
        elif finding.kind == "precision":
            message = finding.message.replace(
                f"output {LOSES_DIGITS}", "steps differ from those in float64"
            )
            yield replace(
                named,
                message=message,
                hint=finding.hint if "Accept" in finding.hint else _DTYPE_HINT,
            )


def _first_difference(trajectory: Trajectory, plan: Plan) -> Finding:
    worst = trajectory.worst_elements[trajectory.first_failure]
    return Finding(
        kind="output",
        where=f"step {plan.steps[trajectory.first_failure] + 1}",
        message=f"the first difference in {trajectory.name}",
        error=worst.error,
        tolerance=worst.tolerance,
        index=worst.at,
    )


def _label(name: str, magnitude: float) -> str:
    return f"{name} with gradients of scale {magnitude:g}"
