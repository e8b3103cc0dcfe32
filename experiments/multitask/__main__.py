"""Trains each task alone, their plain sum, and each method with and without `features=`."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.multitask import _jax_run, _torch_run
from experiments.multitask._problem import (
    BATCH,
    HEADS,
    Method,
    draw_pairs,
    evaluate,
    initial_weights,
)

_BACKENDS = {"torch": _torch_run.train, "jax": _jax_run.train}
_TEST_PAIRS = 10_000
_FROM_GRADIENTS = {
    name: Method(combiner=name) for name in ("pcgrad", "upgrad", "config", "mgda")
} | {"gradnorm": Method(weighting="gradnorm")}
_METHODS = {
    **{f"{task} alone": Method((task,)) for task in HEADS},
    "sum": Method(),
    **{name: Method(weighting=name) for name in ("uncertainty", "dwa")},
    **{
        name + " at features" * at_features: method._replace(at_features=at_features)
        for name, method in _FROM_GRADIENTS.items()
        for at_features in (False, True)
    },
}
_QUICK = ("left alone", "sum", "pcgrad", "pcgrad at features")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Classify two overlaid digits and reconstruct them, on one trunk, with and without balancing."""

    out: Path = Path("runs/multitask")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    steps: int = 600
    seed: int = 0
    """The first seed."""
    seeds: int = 5
    """How many seeds each method is run with."""
    split: Literal["validation", "test"] = "test"
    """The split to evaluate on. Choose settings on validation."""
    quick: bool = False
    """A few steps of four methods, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "seeds")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 30), seeds=1)
    folder = RunFolder(settings.out, settings)
    test_pairs = draw_pairs(np.random.default_rng(0), settings.split, (_TEST_PAIRS,))
    runs: dict[str, list[dict[str, float]]] = {
        x: [] for x in (_QUICK if settings.quick else _METHODS)
    }
    for seed in range(settings.seed, settings.seed + settings.seeds):
        rng = np.random.default_rng(seed)
        start, batches = initial_weights(rng), draw_pairs(rng, "train", (settings.steps, BATCH))
        for name in progress(runs, f"seed {seed}"):
            weights, seconds = _BACKENDS[settings.backend](start, batches, _METHODS[name], seed)
            runs[name].append(
                evaluate(weights, test_pairs, _METHODS[name].tasks) | {"seconds": seconds}
            )
            folder.log(method=name, seed=seed, **runs[name][-1])
    results = {name: _summarize(each, runs["sum"]) for name, each in runs.items()}
    rows = [
        (
            name,
            *(
                f"{x[task]['mean']:.4f} ± {x[task]['std']:.4f}" if task in x else ""
                for task in HEADS
            ),
            f"{x['time']:.2f}",
        )
        for name, x in results.items()
    ]
    header = "method", "left accuracy", "right accuracy", "squared error", "time / sum"
    print_table("Means and standard deviations over the seeds", header, rows)
    folder.finish(results, _draw(results))


def _summarize(runs: list[dict[str, float]], plain: list[dict[str, float]]) -> dict[str, Any]:
    scores = {task: [run[task] for run in runs] for task in HEADS if task in runs[0]}
    found = {
        task: {
            "mean": statistics.fmean(x),
            "std": statistics.stdev(x) if x[1:] else 0.0,
            "seeds": x,
        }
        for task, x in scores.items()
    }
    ratios = (run["seconds"] / other["seconds"] for run, other in zip(runs, plain, strict=True))
    return found | {"time": statistics.median(ratios)}


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(12, 1.2 + 0.25 * len(results)), layout="constrained")
    *by_task, time = figure.subplots(1, len(HEADS) + 1, sharey=True)
    labels = "accuracy on the left digit", "accuracy on the right digit", "squared error"
    for axes, task, label in zip(by_task, HEADS, labels, strict=True):
        for row, found in enumerate(results.values()):
            scores = found.get(task, {}).get("seeds", [])
            axes.plot(scores, [row] * len(scores), "C0.")
        axes.axvline(results["sum"][task]["mean"], color="gray", linestyle=":")
        axes.set(xlabel=label)
    time.barh(range(len(results)), [found["time"] for found in results.values()])
    time.set(xlabel="time over that of the sum", ylim=(len(results), -1))
    time.set_yticks(range(len(results)), list(results))
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
