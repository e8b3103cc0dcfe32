"""Shows reports in the terminal: one row as each arrives, and the details at the end."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from parity._report import Report, one_line, printable

_ROW = "{:<56} {:>11} {:>9}  {:<9} "


def show_rows(arrivals: Iterable[tuple[int, Report]]) -> list[Report]:
    """Print one row for each report as it arrives. Returns the reports, sorted by their numbers."""
    console = Console(soft_wrap=True, highlight=False)  # it flushes each line, to a pipe too
    reports: dict[int, Report] = {}
    for number, report in arrivals:
        if not reports:
            header = _ROW.format("check", "worst error", "tolerance", "judged at") + "verdict"
            console.print(Text(header, "bold"))
        reports[number], worst = report, report.worst
        numbers = (f"{worst.error:.1e}", f"{worst.tolerance:.1e}") if worst else ("-", "-")
        row = _ROW.format(_for_stdout(one_line(report.title)), *numbers, report.judged_at)
        console.print(Text.assemble(row, (report.verdict, "green" if report.ok else "bold red")))
    return [reports[number] for number in sorted(reports)]


def show_details(reports: Sequence[Report]) -> None:
    for report in reports:
        if report.findings or report.notes or report.untested:
            print(f"\n{_for_stdout(str(report))}")
    print(f"\n{sum(report.ok for report in reports)} of {len(reports)} checks agree")


def _for_stdout(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
