"""What every benchmark shares: its flags, and how its timings are logged, printed and drawn."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import torch
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, require_positive

Seconds = dict[str, list[float]]


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings:
    backend: Literal["torch", "jax", "both"] = "both"
    rounds: int = 21
    """How often each contender is timed."""
    seed: int = 0
    quick: bool = False
    """Tiny sizes, to see that it runs. The ratios then mean nothing."""
    large: bool = False
    """The sizes for a GPU."""

    def __post_init__(self) -> None:
        require_positive(self, "rounds")

    def backends(self) -> list[str]:
        chosen: list[str] = ["torch", "jax"] if self.backend == "both" else [self.backend]
        if "jax" in chosen and torch.cuda.is_available() and jax.default_backend() == "cpu":
            raise ValueError(
                "torch has a GPU, but JAX would be timed on the CPU; install the extra [cuda], or "
                "pass --backend torch"
            )
        return chosen


def fastest(seconds: Seconds, prefix: str) -> str:
    """Of the jobs whose names start with `prefix`."""
    names = (name for name in seconds if name.startswith(prefix))
    return min(names, key=lambda name: statistics.median(seconds[name]))


def record(
    folder: RunFolder,
    backend: str,
    seconds: Seconds,
    ratios: Mapping[str, float],
    peak_bytes: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Log and print one backend's results, and return them for the summary."""
    typical = {name: statistics.median(times) for name, times in seconds.items()}
    peaks = peak_bytes or {}
    for name, times in seconds.items():
        folder.log(backend=backend, job=name, seconds=times)
    rows = [
        (name, f"{time:.4f}", f"{peaks[name] / 2**20:.0f}" if name in peaks else "")
        for name, time in typical.items()
    ]
    print_table(backend, ("job", "median seconds", "peak MiB" if peaks else ""), rows)
    print_table("", ("ratio", "value"), [(name, f"{value:.3f}") for name, value in ratios.items()])
    return {"seconds": typical, "ratios": ratios} | ({"peak_bytes": peaks} if peaks else {})


def draw_bars(results: Mapping[str, Any], metric: Literal["seconds", "ratios"]) -> Figure:
    bars = {
        f"{backend}: {name}": value
        for backend, result in results.items()
        for name, value in result[metric].items()
    }
    figure = Figure(figsize=(9, 1 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(bars), list(bars.values()))
    axes.set(xlabel=metric, ylim=(len(bars), -1))
    return figure
