"""The command `gradtwin`. Exit status: 0 if everything agrees, 1 on a mismatch, 2 for wrong use."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from parity._loading import UsageError, components, load_checks
from parity._report import FORMAT_VERSION, Finding, Report
from parity._twin import Check
from twinspec.files import replace_atomically


@dataclass(frozen=True, kw_only=True)
class Run:
    """Run twin checks, and print one row for each."""

    targets: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="COMPONENT|FILE")
    ] = ()
    """The project's components, or Python files that define twins. By default, every component."""
    match: str = ""
    """Run only the checks whose name contains this text."""
    json: Path | None = None
    """Also write the reports to this JSON file."""
    seed: int = 0
    """Chooses the random cotangents and probes."""

    def checks(self) -> list[Check]:
        targets = self.targets or components()
        checks = [check for target in targets for check in load_checks(target, self.seed)]
        if chosen := [check for check in checks if self.match in check.name]:
            return chosen
        raise UsageError(
            f"no check's name contains {self.match!r}; the first is {checks[0].name!r}"
        )


def main(argv: Sequence[str] | None = None) -> int:
    command: Run = tyro.extras.subcommand_cli_from_dict({"run": Run}, prog="gradtwin", args=argv)
    try:
        if command.seed < 0:
            raise UsageError(f"--seed is {command.seed}; it must be 0 or more")
        _check_writable(command.json)
        checks = command.checks()
        errors = Console(stderr=True)
        steps = track(
            checks, "Checking", console=errors, transient=True, disable=not errors.is_terminal
        )
        reports = [_run(check) for check in steps]
        _print(reports)
        if command.json is not None:
            _save_json(command.json, reports)
    except (UsageError, OSError) as error:
        print(f"gradtwin: {error}", file=sys.stderr)
        return 2
    return 0 if all(report.ok for report in reports) else 1


def _check_writable(path: Path | None) -> None:
    if path is not None:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; give the name of a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)


def _run(check: Check) -> Report:
    try:
        report = check.run()
    except Exception as error:  # one broken case must not cost the results of the others
        message = f"{type(error).__name__}: {error}"
        report = Report(
            title="", findings=[Finding(kind="exception", where="the case", message=message)]
        )
    report.title = check.name
    return report


def _print(reports: Sequence[Report]) -> None:
    numbers = (Column(name, justify="right") for name in ("worst error", "tolerance"))
    table = Table(
        Column("check", overflow="fold"), *numbers, "judged at", "verdict", box=box.SIMPLE_HEAD
    )
    for report in reports:
        worst = report.worst
        figures = (f"{worst.error:.1e}", f"{worst.tolerance:.1e}") if worst else ("-", "-")
        verdict = Text(report.verdict, "green" if report.ok else "bold red")
        table.add_row(Text(report.title), *figures, report.judged_at, verdict)
    Console(width=None if sys.stdout.isatty() else 160).print(table)
    for report in reports:
        if report.findings or report.notes:
            print(report, end="\n\n")
    print(f"{sum(report.ok for report in reports)} of {len(reports)} checks agree")


def _save_json(path: Path, reports: Sequence[Report]) -> None:
    document = {
        "format_version": FORMAT_VERSION,
        "ok": all(report.ok for report in reports),
        "checks": [report.to_dict() for report in reports],
    }
    with replace_atomically(path) as partial:
        partial.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
