"""The `gradtwin` command.

It exits with 0 if everything agrees, 1 if not, 2 on a usage error, and 130 if it is stopped.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from importlib import metadata
from pathlib import Path

import tyro

from parity._cli.commands import Compare, Run
from parity._cli.loading import UsageError
from parity._cli.output import show_details, show_rows
from parity._isolation.devices import on_device
from parity._report import FORMAT_VERSION, Report, printable
from parity._report.html import save_page
from twinspec.files import write_json

_SECONDS_BETWEEN_SAVES = 2  # a save after every check would take quadratic time


def main(argv: Sequence[str] | None = None) -> int:
    if "--version" in (sys.argv[1:] if argv is None else argv):
        print(f"gradtwin {metadata.version('gradtwin')}")
        return 0
    commands: dict[str, Callable[..., Run | Compare]] = {"run": Run, "compare": Compare}
    command = tyro.extras.subcommand_cli_from_dict(
        commands, prog="gradtwin", description="`gradtwin --version` prints the version.", args=argv
    )
    try:
        if command.seed < 0:
            raise UsageError(f"--seed is {command.seed}; it must be 0 or more")
        for flag in "json", "html", "search", "counterexample":
            _check_writable(getattr(command, flag, None))
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGTERM, signal.default_int_handler)
                stack.callback(signal.signal, signal.SIGTERM, before)
            try:
                stack.enter_context(on_device(command.device) if command.device else nullcontext())
            except ValueError as error:
                raise UsageError(str(error)) from None
            arrivals = command.reports()
            stack.callback(arrivals.close)
            reports = show_rows(_saving(arrivals, command.json) if command.json else arrivals)
        if command.json is not None:
            _save_json(command.json, reports, finished=True)
        if command.html is not None:
            save_page(command.html, reports)
        show_details(reports)
    except (UsageError, OSError) as error:
        print(printable(f"gradtwin: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gradtwin: stopped before all checks had run", file=sys.stderr)
        return 130
    return 0 if all(report.ok for report in reports) else 1


def _check_writable(path: Path | None) -> None:
    if path is not None:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; give the name of a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)


def _saving(arrivals: Iterable[tuple[int, Report]], path: Path) -> Iterator[tuple[int, Report]]:
    """Save the reports as they arrive, so that a run that is killed keeps them."""
    reports, saved_at = [], -float("inf")
    try:
        for number, report in arrivals:
            reports.append(report)
            if not report.ok or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                _save_json(path, reports, finished=False)
                saved_at = time.monotonic()
            yield number, report
    except KeyboardInterrupt:
        _save_json(path, reports, finished=False)
        raise


def _save_json(path: Path, reports: Sequence[Report], *, finished: bool) -> None:
    document = {
        "format_version": FORMAT_VERSION,
        "ok": finished and all(report.ok for report in reports),
        "finished": finished,
        "checks": [report.to_dict() for report in reports],
    }
    write_json(path, document, allow_nan=False)
