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

from parity._report.findings import Finding, Measurement, one_line, printable
from parity._report.html import save_page
from parity._report.origin import Origin, WeightSource, side_by_side

FORMAT_VERSION = 1
_FINDINGS_SHOWN, _ORIGINS_SHOWN = 12, 6

Verdict = Literal["agree", "differ", "precision", "inconclusive"]


@dataclass(kw_only=True)
class Report:
    """The result of a check.

    Printing a report gives a readable summary. A report is true only if its verdict is "agree", so
    `assert report` works.

    Attributes:
        title: What was compared with what.
        judged_at: The precision at which the two sides were compared, such as "float64". It is lower
            if some code could not run in float64, or if a constant had been rounded beforehand.
        findings: Every failure, and any NaN that both sides share.
        measurements: The worst element of each tensor that was compared, whether it passed or not.
        notes: What limits the verdict, such as a side that casts to float32.
        untested: What no input exercised, and what to pass to cover it.
        conclusive: False if the check could have missed a real difference. A note then says why.
        first_divergence: From `compare_modules`: the dotted name of the first submodule that differs.
            It is "" for the top module's own code, and None if nothing differs.
        layers: From `compare_modules`: the error in each submodule's output, in the order of the
            forward pass. If only gradients differ, it is the error in the gradient of each
            submodule's input, in the order of the backward pass.
        first_step: From `compare_optimizers`: the first step that differs, counted from 1.
        steps: From `compare_optimizers`: the worst error after each step.
        counterexample: From `search`, and from `compare_modules` if only a variation differs: the
            smallest failing arguments that were found.
        origin: The source lines at which two functions or models first differ. It is None if they
            agree, or if no line can be named.
        later_origins: From `compare_modules`: the other faults that `origins` lists.
        weight_map: From `compare_modules`: where each array of the port comes from, by dotted name.

    Examples:
        >>> import json, numpy as np, torch
        >>> from parity import compare
        >>> x = np.array([1.0, 2.0, -3.0])
        >>> report = compare(torch.relu, np.abs, x, frameworks=("torch", "numpy"))
        >>> report.verdict, report.ok, report.worst.error
        ('differ', False, 3.0)
        >>> report.to_dict()["findings"][0]["kind"], json.loads(report.to_json())["verdict"]
        ('output', 'differ')
        >>> report.save_html("report.html")
        >>> report.raise_if_failed()
        Traceback (most recent call last):
        AssertionError: torch against numpy: differ (judged at float64)
        - output: at [2], torch gives 0, numpy gives 3 (error 3.0e+00, tolerance ...)
        ...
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
    untested: list[str] = field(default_factory=list)
    later_origins: list[Origin] = field(default_factory=list)

    @property
    def origins(self) -> list[Origin]:
        """Every distinct fault, starting with `origin`. The same lines in many layers are one."""
        return [self.origin, *self.later_origins] if self.origin else []

    @property
    def verdict(self) -> Verdict:
        """The outcome: "agree", "differ", "precision" or "inconclusive".

        It is "precision" if every failure is of that kind, and "differ" if any is of another kind.
        Without a failure it is "agree", or "inconclusive" if `conclusive` is false.
        """
        kinds = {finding.kind for finding in self.findings} - {"nan"}
        if kinds:
            return "precision" if kinds == {"precision"} else "differ"
        return "agree" if self.conclusive else "inconclusive"

    @property
    def ok(self) -> bool:
        """Whether the verdict is "agree"."""
        return self.verdict == "agree"

    @property
    def worst(self) -> Measurement | None:
        """The measurement with the largest ratio of error to tolerance, or None if there is none."""
        return max(self.measurements, key=lambda measurement: measurement.excess, default=None)

    @property
    def hints(self) -> list[str]:
        """The hints of the findings, without duplicates."""
        return list(dict.fromkeys(finding.hint for finding in self.findings if finding.hint))

    def raise_if_failed(self) -> None:
        """Raise unless the verdict is "agree".

        Raises:
            AssertionError: With the readable report as its message.
        """
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain data that `json.dumps` accepts.

        Returns:
            Every field except `counterexample` and `later_origins`, and also `format_version`,
            `verdict`, `ok` and `origins`. A number that is not finite becomes None.
        """

        def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items
            }

        summary = {"format_version": FORMAT_VERSION, "verdict": self.verdict, "ok": self.ok}
        fields = dataclasses.asdict(
            dataclasses.replace(self, counterexample=None), dict_factory=finite
        )
        del fields["counterexample"]  # arrays belong in `save_inputs`
        later = fields.pop("later_origins")
        return summary | fields | {"origins": [fields["origin"], *later] if self.origin else []}

    def to_json(self) -> str:
        """Convert the report to JSON.

        Returns:
            The result of `to_dict`, as indented JSON text.
        """
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained HTML page, with the error by layer, step and tensor.

        Args:
            path: The file to write. An existing file is replaced.
        """
        save_page(Path(path), [self])

    def __bool__(self) -> bool:
        return self.ok  # so that `assert report` cannot pass by accident

    def __str__(self) -> str:
        lines = [f"{one_line(self.title)}: {self.verdict} (judged at {self.judged_at})"]
        if self.ok and (worst := self.worst):
            lines.append(f"Worst error {worst.error:.1e}, tolerance {worst.tolerance:.1e}.")
        lines += [f"Untested: {line}" for line in self.untested]
        if self.origin is not None:
            lines.append(str(self.origin))
        lines += [f"Hint: {hint}" for hint in self.hints]
        for origin in self.origins[1:_ORIGINS_SHOWN]:
            lines += ["They also differ in another block:", side_by_side(origin)]
        if (more := len(self.origins) - _ORIGINS_SHOWN) > 0:
            lines.append(f"... and {more} more in report.origins")
        if self.first_divergence is not None:
            lines.append(f"First divergence: {self.first_divergence or 'the top module'}")
        lines += [f"- {finding}" for finding in self.findings[:_FINDINGS_SHOWN]]
        if (more := len(self.findings) - _FINDINGS_SHOWN) > 0:
            lines.append(f"... and {more} more in report.findings")
        return printable("\n".join(lines + [f"Note: {note}" for note in self.notes]))


def merge_reports(title: str, reports: Iterable[Report]) -> Report:
    """Combine reports into one that fails if any does. Each entry names the report it came from."""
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
        merged.untested += [line for line in report.untested if line not in merged.untested]
        merged.conclusive &= report.conclusive
        if merged.origin is None:
            merged.origin, merged.later_origins = report.origin, report.later_origins
    return merged
