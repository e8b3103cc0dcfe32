"""Times the bucket loss, forward and backward, and measures its peak memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import ratio, time_interleaved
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
        results[backend] = record(folder, backend, seconds, _ratios(seconds, peaks), peaks)
    folder.finish({"sizes": sizes._asdict()} | results, _draw(results))


def _ratios(seconds: Seconds, peaks: dict[str, int]) -> dict[str, float]:
    ratios = {
        "time / fastest floor": ratio(seconds, "bucket", fastest(seconds, "floor")),
        "dense time / fastest floor": ratio(seconds, "dense", fastest(seconds, "floor")),
        "time / dense": ratio(seconds, "bucket", "dense"),
        "memory / dense": peaks["bucket"] / peaks["dense"],
        "time at ten times the positions": ratio(seconds, "ten times", "bucket"),
        "time with half masked": ratio(seconds, "half masked", "bucket"),
    }
    if "linear_cross_entropy, auto" in seconds:
        peer = fastest(seconds, "linear_cross_entropy")
        ratios["labels only / fastest linear_cross_entropy"] = ratio(seconds, "labels only", peer)
    if "triton" in seconds:
        ratios["triton / fastest floor"] = ratio(seconds, "triton", fastest(seconds, "floor"))
        ratios["triton's memory / dense"] = peaks["triton"] / peaks["dense"]
    if "Liger" in seconds:
        ratios["triton, labels only / Liger"] = ratio(seconds, "triton, labels only", "Liger")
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
