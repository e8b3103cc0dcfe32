"""Runs the twin checks, the tests of placement and every benchmark on a GPU, and writes one results file."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from experiments._run import hardware, print_table, require_positive, run_script
from experiments.benchmarks import NAMES, size_flags
from twinspec.files import read_json, read_json_lines, write_json

_LOG_CHARACTERS = 4000  # of a step's output, kept if it fails


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check the project on a GPU, with no download. A step that fails does not stop the others."""

    out: Path = Path("runs/gpu_check")
    """Folder for results.json, and for each step's own files."""
    minutes: float = 30
    """For all steps together. Each has its share of what is left, and is stopped after that."""
    seed: int = 0
    quick: bool = False
    """Rehearse on a CPU: a few twin checks, with Triton's interpreter, and tiny benchmarks."""

    def __post_init__(self) -> None:
        require_positive(self, "minutes")


class Step(NamedTuple):
    """`share` is of the time, beside the other steps'. `result` is the JSON file that it writes."""

    name: str
    command: list[str]
    result: Path | None
    share: float


def main(settings: Settings) -> None:
    if not (settings.quick or torch.cuda.is_available()):
        raise ValueError("torch finds no GPU; pass --quick to rehearse on a CPU")
    settings.out.mkdir(parents=True, exist_ok=True)
    environment = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | (
        {"TRITON_INTERPRET": "1"} if settings.quick else {}
    )
    steps = run_steps(_steps(settings), 60 * settings.minutes, settings.out, environment)
    rows = [(name, step["status"], f"{step['seconds']:.0f}") for name, step in steps.items()]
    print_table(str(settings.out / "results.json"), ("step", "status", "seconds"), rows)
    if any(step["status"] != "passed" for step in steps.values()):
        sys.exit(1)


def run_steps(
    steps: list[Step], seconds: float, out: Path, environment: dict[str, str]
) -> dict[str, dict[str, Any]]:
    """The file is written again after each, so that nothing is lost if the machine goes."""
    deadline, found = time.monotonic() + seconds, {}
    for index, step in enumerate(steps):
        # Most steps end early, so each may also have some of the later ones' time.
        share = step.share / (step.share + sum(later.share for later in steps[index + 1 :]) / 2)
        found[step.name] = _run(step, share * (deadline - time.monotonic()), out, environment)
        write_json(out / "results.json", {"hardware": hardware(), "steps": found})
    return found


def _steps(settings: Settings) -> list[Step]:
    python, seed = [sys.executable, "-m"], ["--seed", str(settings.seed)]
    reports = settings.out / "twins.json"
    cores = str(min(os.cpu_count() or 1, 16))
    where = (
        ["distill", "--match", "head"] if settings.quick else ["--device", "cuda", "--jobs", cores]
    )
    tests = ["pytest", "-q", "-m", "gpu", "-n", "0" if settings.quick else "6", "tests/devices"]
    steps = [
        Step(
            "twins", [*python, "parity", "run", *where, "--json", str(reports), *seed], reports, 3
        ),
        Step("tests", [*python, *tests], None, 2),
    ]
    for name in NAMES:
        folder = settings.out / name
        flags = size_flags(name, quick=settings.quick, large=True)
        command = [*python, f"experiments.benchmarks.{name}", "--out", str(folder), *seed, *flags]
        steps.append(
            Step(name, command, folder / "summary.json", 2 if name == "bucket_loss" else 1)
        )
    return steps


def _run(step: Step, limit: float, out: Path, environment: dict[str, str]) -> dict[str, Any]:
    began, log = time.monotonic(), out / f"{step.name}.log"
    metrics = out / step.name / "metrics.jsonl"  # which a benchmark writes as it goes
    for earlier in filter(None, [step.result, metrics]):
        earlier.unlink(missing_ok=True)
    print(f"Running {step.name} for at most {limit:.0f} s", flush=True)
    with log.open("wb") as file:
        options: dict[str, Any] = {"stdout": file, "stderr": file, "env": os.environ | environment}
        process = subprocess.Popen(step.command, start_new_session=True, **options)
        try:
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which hold the GPU
                process.wait()
    found: dict[str, Any] = {"status": status, "seconds": time.monotonic() - began}
    if step.result and step.result.exists():
        found["results"] = read_json(step.result)
    elif metrics.exists():
        found["metrics"] = [record for _, record in read_json_lines(metrics)]
    if status != "passed":
        found["output"] = log.read_text(errors="replace")[-_LOG_CHARACTERS:]
    return found


if __name__ == "__main__":
    run_script(Settings, main)
