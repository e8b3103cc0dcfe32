"""Times the bucket loss, forward and backward, and measures its peak memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import Job, ratio, time_interleaved
from experiments.benchmarks._report import BenchmarkSettings, Seconds, fastest, record
from experiments.benchmarks.bucket_loss import _jax_jobs, _torch_jobs
from experiments.benchmarks.bucket_loss._problem import (
    FULL,
    LARGE,
    QUICK,
    make_batches,
    make_weights,
)

_SIDES = {"torch": _torch_jobs, "jax": _jax_jobs}
_QUEUED_CALLS = 4


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time the bucket loss beside its floor (the matrix products alone) and the dense loss."""

    out: Path = Path("runs/benchmarks/bucket_loss")
    """Folder for the results."""
    rounds: int = 5
    """How often each contender is timed."""
    large: bool = False
    """For a GPU: 8192 positions, width 4096 and vocabulary 128256, in bfloat16."""


def main(settings: Settings) -> None:
    sizes = QUICK if settings.quick else LARGE if settings.large else FULL
    folder = RunFolder(settings.out, settings)
    rng = np.random.default_rng(settings.seed)
    weights = make_weights(sizes, rng)
    batches = make_batches(sizes, rng)
    results = {}
    for backend in settings.backends():
        jobs = _SIDES[backend].make_jobs(
            weights, batches, "bfloat16" if settings.large else "float32"
        )
        seconds = time_interleaved(jobs, settings.rounds)
        peaks = {name: _SIDES[backend].peak_bytes(job) for name, job in jobs.items()}
        ratios = _ratios(seconds, peaks) | _floor_and_peer_ratios(seconds)
        if settings.large:
            queued = _floor_and_peer_ratios(_time_queued(jobs, settings.rounds))
            ratios |= {f"queued, {name}": value for name, value in queued.items()}
        results[backend] = record(folder, backend, seconds, ratios, peaks)
    folder.finish({"sizes": sizes._asdict()} | results, _draw(results))


def _time_queued(jobs: Mapping[str, Job], rounds: int) -> Seconds:
    """Several calls with no wait between them. As in training, the host then runs ahead of the device."""

    def in_a_row(job: Job) -> Any:
        for _ in range(_QUEUED_CALLS - 1):
            job()
        return job()

    names = (name for name in jobs if name not in ("ten times", "half masked", "dense"))
    return time_interleaved({name: partial(in_a_row, jobs[name]) for name in names}, rounds)


def _ratios(seconds: Seconds, peaks: dict[str, int]) -> dict[str, float]:
    return {
        "dense time / fastest floor": ratio(seconds, "dense", fastest(seconds, "floor")),
        "time / dense": ratio(seconds, "bucket", "dense"),
        "memory / dense": peaks["bucket"] / peaks["dense"],
        "time at ten times the positions": ratio(seconds, "ten times", "bucket"),
        "time with half masked": ratio(seconds, "half masked", "bucket"),
    }


def _floor_and_peer_ratios(seconds: Seconds) -> dict[str, float]:
    floor = fastest(seconds, "floor")
    ratios = {"time / fastest floor": ratio(seconds, "bucket", floor)}
    if "linear_cross_entropy, auto" in seconds:
        peer = fastest(seconds, "linear_cross_entropy")
        ratios["labels only / fastest linear_cross_entropy"] = ratio(seconds, "labels only", peer)
    if "a sixteenth" in seconds:
        ratios["torch's operators / fastest floor"] = ratio(seconds, "torch's operators", floor)
        ratios["a sixteenth / its floor"] = ratio(seconds, "a sixteenth", "a sixteenth's floor")
    if "labels only, trained head" in seconds:
        for head, ours in ("frozen", "labels only"), ("trained", "labels only, trained head"):
            peer = f"Liger, {head} head"
            ratios[f"{ours} / default Liger"] = ratio(seconds, ours, f"{peer}, budget 1")
            ratios[f"{ours} / fastest Liger"] = ratio(seconds, ours, fastest(seconds, peer))
    return ratios


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.2 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False, sharey="row")
    for (backend, result), (time_axes, memory_axes) in zip(results.items(), rows, strict=True):
        names = [name for name in reversed(result["seconds"]) if name != "ten times"]
        time_axes.barh(names, [result["seconds"][name] for name in names])
        memory_axes.barh(names, [result["peak_bytes"][name] / 2**20 for name in names])
        time_axes.set(title=backend, xlabel="seconds")
        memory_axes.set(xlabel="peak MiB")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
