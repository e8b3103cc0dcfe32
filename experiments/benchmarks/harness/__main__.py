"""Times `parity.compare_modules` on right, faulty and untraceable ports, each beside its floor."""

import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.benchmarks._report import draw_bars
from experiments.benchmarks.harness._jobs import Job, measure

_KINDS = ("floor", "right", "faulty")
_JOBS = [
    *(Job("Llama", "tiny", kind) for kind in (*_KINDS, "untraceable", "exploring")),
    *(Job("Llama", "tiny", "right", checks) for checks in (2, 20)),
    *(Job("scanned GPT-2", "tiny", kind) for kind in _KINDS),
    *(Job(model, "124M", kind) for model in ("GPT-2", "scanned GPT-2") for kind in _KINDS),
    Job("GPT-2", "124M", "exploring"),
]
_LARGE = [Job("GPT-2", "500M", kind) for kind in ("floor", "right")]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Measure the time and the peak memory of a verdict, over those of running both models once."""

    out: Path = Path("runs/benchmarks/harness")
    """Folder for the results."""
    packages: Path = Path("build/real_ports")
    """Where `make real-ports` puts transformers 4.57. Without it, only the scanned port is timed."""
    match: str = ""
    """Run only the subjects whose name contains this text, such as "Llama" or "124M"."""
    rounds: int = 3
    """How often each tiny subject is timed. A larger one is timed once."""
    seed: int = 0
    quick: bool = False
    """Only the tiny scanned port, once."""
    large: bool = False
    """Only a GPT-2 of 500M parameters, which needs 20 GB."""

    def __post_init__(self) -> None:
        require_positive(self, "rounds")


def main(settings: Settings) -> None:
    folder, jobs = RunFolder(settings.out, settings), _chosen(settings)
    rounds = 1 if settings.quick else settings.rounds
    repeated = [job for job in jobs if job.size == "tiny" and job.checks == 1]
    runs: dict[Job, list[dict[str, Any]]] = {job: [] for job in jobs}
    for job in progress([*jobs, *repeated * (rounds - 1)], "Timing"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs[job].append(pool.submit(measure, job, settings.seed).result())
        folder.log(**job._asdict(), **runs[job][-1])
        if runs[job][-1]["verdict"] != {"floor": "", "faulty": "differ"}.get(job.kind, "agree"):
            sys.exit(f"{job} gave the verdict {runs[job][-1]['verdict']}")

    def typical(job: Job, key: str) -> float:
        return float(statistics.median(run[key] for run in runs[job]))

    rows, ratios = [], dict[str, float]()
    for job in jobs:
        name = f"{job.model}, {job.size}, {job.kind}" + f", {job.checks} checks" * (job.checks > 1)
        floor = Job(job.model, job.size, "floor")
        seconds, peak = typical(job, "seconds"), typical(job, "peak_bytes")
        over = seconds / typical(floor, "seconds"), peak / typical(floor, "peak_bytes")
        figures = seconds, over[0], peak / 1e9, over[1]
        rows.append([name, *(f"{x:.2f}" for x in figures), f"{typical(job, 'compilations'):.0f}"])
        if job != floor:
            ratios |= {f"{name}: time / floor": over[0], f"{name}: memory / floor": over[1]}
    header = "job", "seconds", "over the floor", "peak GB", "over the floor", "compilations"
    print_table("A verdict beside its floor", header, rows)
    results = {"harness": {"ratios": ratios}}
    folder.finish(results, draw_bars(results, "ratios"))


def _chosen(settings: Settings) -> list[Job]:
    sys.path.insert(0, str(settings.packages.resolve()))  # the workers inherit this
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    jobs = _LARGE if settings.large else _JOBS
    if not metadata.version("transformers").startswith("4.") or settings.quick:
        print(
            "Flax's models are left out. They need `make real-ports`, and no --quick.",
            file=sys.stderr,
        )
        jobs = [job for job in jobs if job.model == "scanned GPT-2"]
    jobs = [job for job in jobs if job.size == "tiny" or not settings.quick]
    if not (jobs := [job for job in jobs if settings.match in f"{job.model}, {job.size}"]):
        raise ValueError(f"no subject is left to run with --match {settings.match!r}")
    return jobs


if __name__ == "__main__":
    run_script(Settings, main)
