"""What a check found: as data, text, JSON and HTML."""

from parity._report.findings import Finding, Kind, Measurement, at_element, printable
from parity._report.report import FORMAT_VERSION, Report, merge_reports

__all__ = [
    "FORMAT_VERSION",
    "Finding",
    "Kind",
    "Measurement",
    "Report",
    "at_element",
    "merge_reports",
    "printable",
]
