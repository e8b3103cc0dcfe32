"""What a check found, as data and as text."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import ml_dtypes

from parity._report.findings import Finding, Measurement, printable
from parity._report.html import save_page
from parity._report.origin import Origin, WeightSource

FORMAT_VERSION = 1
_FINDINGS_SHOWN = 12

Verdict = Literal["agree", "differ", "precision", "inconclusive"]


@dataclass(kw_only=True)
class Report:
    """The result of a check. Printing it gives the readable form.

    Attributes:
        title: What was compared with what.
        judged_at: The precision at which the mathematics was compared, such as "float64".
        findings: Everything wrong, and any NaN that both sides share.
        measurements: One for each tensor compared, whether it passed or not.
        notes: Limits of this verdict, such as a side that narrows to float32.
        conclusive: False if there was nothing finite to compare.
        first_divergence: From `compare_modules`: the dotted name of the torch submodule at fault.
            It is "" for the top module's own code, and None if nothing diverges.
        layers: From `compare_modules`: each submodule's output in the order of the forward pass or,
            for a fault in the backward pass, its input's gradient in the order of that.
        first_step: From `compare_optimizers`: the first step that differs, counted from 1.
        steps: From `compare_optimizers`: the worst gap after each step.
        counterexample: From `search`: the smallest failing arguments that were found.
        origin: The lines of source at which two functions or models part. None if they agree, or
            if a note says why no line can be named.
        weight_map: From `compare_modules`: where each array of the port comes from, by dotted name.
    """

    title: str
    judged_at: str = "float64"
    findings: list[Finding] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conclusive: bool = True
    first_divergence: str | None = None
    layers: list[Measurement] = field(default_factory=list)
    first_step: int | None = None
    steps: list[Measurement] = field(default_factory=list)
    counterexample: tuple[Any, ...] | None = None
    origin: Origin | None = None
    weight_map: dict[str, WeightSource] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        kinds = {finding.kind for finding in self.findings} - {"nan"}
        if kinds:
            return "precision" if kinds == {"precision"} else "differ"
        return "agree" if self.conclusive else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.verdict == "agree"

    @property
    def worst(self) -> Measurement | None:
        return max(self.measurements, key=lambda measurement: measurement.excess, default=None)

    @property
    def hints(self) -> list[str]:
        """The findings' hints, each once."""
        return list(dict.fromkeys(finding.hint for finding in self.findings if finding.hint))

    def raise_if_failed(self) -> None:
        """Raise an `AssertionError` holding the readable report, unless the verdict is "agree"."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types. An error that is not finite becomes None."""

        def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items
            }

        summary = {"format_version": FORMAT_VERSION, "verdict": self.verdict, "ok": self.ok}
        fields = dataclasses.asdict(
            dataclasses.replace(self, counterexample=None), dict_factory=finite
        )
        del fields["counterexample"]  # arrays belong in `save_inputs`
        return summary | fields

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page."""
        save_page(Path(path), [self])

    def __bool__(self) -> bool:
        return self.ok  # so that `assert report` cannot pass by accident

    def __str__(self) -> str:
        lines = [f"{self.title}: {self.verdict} (judged at {self.judged_at})"]
        if self.ok and (worst := self.worst):
            lines.append(f"Worst error {worst.error:.1e}, tolerance {worst.tolerance:.1e}.")
        if self.origin is not None:
            lines.append(str(self.origin))
        lines += [f"Hint: {hint}" for hint in self.hints]
        if self.first_divergence is not None:
            lines.append(f"First divergence: {self.first_divergence or 'the top module'}")
        lines += [f"- {finding}" for finding in self.findings[:_FINDINGS_SHOWN]]
        if (more := len(self.findings) - _FINDINGS_SHOWN) > 0:
            lines.append(f"... and {more} more in report.findings")
        return printable("\n".join(lines + [f"Note: {note}" for note in self.notes]))


def merge_reports(title: str, reports: Iterable[Report]) -> Report:
    """One report that fails if any does, each entry marked with the title of its source."""
    merged = Report(title=title)
    for report in reports:
        merged.judged_at = max(
            merged.judged_at, report.judged_at, key=lambda name: float(ml_dtypes.finfo(name).eps)
        )
        merged.findings += [
            dataclasses.replace(finding, where=f"{finding.where} ({report.title})")
            for finding in report.findings
        ]
        merged.measurements += [
            dataclasses.replace(measurement, where=f"{measurement.where} ({report.title})")
            for measurement in report.measurements
        ]
        merged.notes += [note for note in report.notes if note not in merged.notes]
        merged.conclusive &= report.conclusive
        merged.origin = merged.origin or report.origin
    return merged
