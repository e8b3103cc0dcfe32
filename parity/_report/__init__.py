"""What a check found: as data, text, JSON and HTML."""

from parity._report.findings import Finding, Kind, Measurement, at_element, one_line, printable
from parity._report.origin import Origin, Site, WeightSource
from parity._report.report import FORMAT_VERSION, Report, merge_reports

__all__ = [
    "FORMAT_VERSION",
    "Finding",
    "Kind",
    "Measurement",
    "Origin",
    "Report",
    "Site",
    "WeightSource",
    "at_element",
    "merge_reports",
    "one_line",
    "printable",
]
