"""Turns the comparisons of two optimizers' trajectories into one report, step by step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity._core.comparison import Comparison
from parity._core.mathematics import Judgement
from parity._core.tolerance import Gap, distance, worst_gap
from parity._core.training_loop import Plan
from parity._report import Finding, Measurement, Report, merge_reports

_OWN_DTYPE = (
    "The two agree in float64 but not at the parameters' own dtype. A setting may follow the dtype, "
    "as an epsilon that defaults to the dtype's own does; or the state is too narrow."
)


class Track(NamedTuple):
    """One parameter's gap after each step, under one size of gradient."""

    name: str
    magnitude: float
    leaf: int
    gaps: list[Gap]

    @property
    def first_failure(self) -> int:
        return next(row for row, gap in enumerate(self.gaps) if gap.exceeded)


def summarise(
    comparisons: Mapping[float, Comparison], names: Mapping[int, str], plan: Plan
) -> tuple[Report, list[Track]]:
    """The report, and the tracks that fail, the earliest first. `names` holds the leaves compared."""

    def worst(where: str, gaps: Iterable[Gap]) -> Measurement:
        return max((gap.measurement("output", where) for gap in gaps), key=lambda m: m.excess)

    reports = [comparison.report for comparison in comparisons.values()]
    report = merge_reports(reports[0].title, reports)
    tracks: list[Track] = []
    report.findings = []
    for magnitude, (one, judgement, _) in comparisons.items():
        assert judgement is not None
        tracks += _tracks(judgement, magnitude, names)
        report.findings += _other_findings(one.findings, magnitude, names)
    report.measurements = [worst(track.name, track.gaps) for track in tracks]
    by_step = zip(plan.steps, *(track.gaps for track in tracks), strict=True)
    report.steps = [worst(f"step {step + 1}", gaps) for step, *gaps in by_step]
    failed = [track for track in tracks if any(gap.exceeded for gap in track.gaps)]
    failed.sort(key=lambda track: track.first_failure)
    if failed:
        report.first_step = int(plan.steps[failed[0].first_failure]) + 1
        report.findings = [_first_difference(track, plan) for track in failed]
    return report, failed


def _tracks(judgement: Judgement, magnitude: float, names: Mapping[int, str]) -> Iterator[Track]:
    for (leaf, name), quantity in zip(names.items(), judgement.gaps, strict=True):
        error, allowed = distance(*judgement.values(quantity)), judgement.allowed(quantity)
        gaps = [
            worst_gap(np.asarray(e), np.asarray(a)) for e, a in zip(error, allowed, strict=True)
        ]
        yield Track(_under(name, magnitude), magnitude, leaf, gaps)


def _other_findings(
    findings: Sequence[Finding], magnitude: float, names: Mapping[int, str]
) -> Iterator[Finding]:
    by_output = {f"output[{leaf}]": _under(name, magnitude) for leaf, name in names.items()}
    for finding in findings:
        named = replace(finding, where=by_output.get(finding.where, finding.where))
        if finding.kind == "nan":
            yield named
        elif finding.kind == "precision":
            message = finding.message.replace(
                "output loses more digits than the other side", "steps differ from those in float64"
            )
            yield replace(
                named,
                message=message,
                hint=finding.hint if "Accept" in finding.hint else _OWN_DTYPE,
            )


def _first_difference(track: Track, plan: Plan) -> Finding:
    gap = track.gaps[track.first_failure]
    return Finding(
        kind="output",
        where=f"step {plan.steps[track.first_failure] + 1}",
        message=f"the first difference in {track.name}",
        error=gap.error,
        tolerance=gap.tolerance,
        index=gap.at,
    )


def _under(name: str, magnitude: float) -> str:
    return f"{name} under gradients of size {magnitude:g}"
