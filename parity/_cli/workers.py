"""Runs checks in this process or in several, and yields each report as soon as it is ready."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from parity._checks.twin import Check
from parity._cli.loading import UsageError, load_checks
from parity._isolation.devices import on_device
from parity._report import Finding, Report

_MAX_JOBS = 16  # each takes a gigabyte, and some seconds to start


@dataclass(frozen=True)
class Selection:
    """Which checks to run. A check cannot be sent to another process, so each loads its own."""

    targets: tuple[str, ...]
    match: str
    seed: int
    device: str | None

    def placed(self) -> AbstractContextManager[None]:
        return on_device(self.device) if self.device else nullcontext()

    def checks(self) -> list[Check]:
        checks = [check for target in self.targets for check in load_checks(target, self.seed)]
        chosen = [check for check in checks if self.match in check.name]
        if not chosen:
            raise UsageError(
                f"no check's name contains {self.match!r}; the first is {checks[0].name!r}"
            )
        return chosen


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_JOBS)


def run_here(selection: Selection) -> Iterator[tuple[int, Report]]:
    yield from enumerate(map(_run, selection.checks()))


def run_in_workers(
    selection: Selection, jobs: int, xla_flags: Sequence[str]
) -> Iterator[tuple[int, Report]]:
    """Yield each check's number and report, in the order in which they finish."""
    context = multiprocessing.get_context("spawn")
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (jobs, xla_flags))
    try:
        # One task for each worker, so that they all start at once.
        counts = [pool.submit(_count, selection) for _ in range(jobs)]
        numbers = range(counts[0].result())
        futures = {pool.submit(_run_number, selection, number): number for number in numbers}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenProcessPool:
        raise UsageError("a worker died, perhaps for lack of memory; try --jobs 1") from None
    finally:
        workers = set(multiprocessing.active_children()) - others
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:  # a running check cannot be cancelled
            worker.kill()


def quick_compilation() -> list[str]:
    """XLA flags that turn optimisations off, for checks that spend most of their time compiling."""
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if metadata.version("jaxlib").startswith("0.10."):  # later versions abort on this flag
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return flags


def _start_worker(jobs: int, xla_flags: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A flag's last value wins, so the user's flags come last.
    os.environ["XLA_FLAGS"] = " ".join([*xla_flags, os.environ.get("XLA_FLAGS", "")]).strip()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(available_cores() // jobs, 1)))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@cache
def _loaded(selection: Selection) -> list[Check]:
    with selection.placed():
        return selection.checks()


def _count(selection: Selection) -> int:
    return len(_loaded(selection))


def _run_number(selection: Selection, number: int) -> Report:
    with selection.placed():
        return _run(_loaded(selection)[number])


def _run(check: Check) -> Report:
    try:
        report = check.run()
    except (Exception, SystemExit) as error:  # one broken case must not lose the other results
        message = f"{type(error).__name__}: {error}"
        report = Report(
            title="", findings=[Finding(kind="exception", where="the case", message=message)]
        )
    report.title = check.name
    return report
