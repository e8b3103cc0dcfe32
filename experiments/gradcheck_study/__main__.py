"""Counts each checker's caught faults, false alarms and evaluations."""

import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.gradcheck_study import _cast_pairs, _development_pairs, _later_pairs
from experiments.gradcheck_study._methods import METHODS
from experiments.gradcheck_study._problems import Pair
from experiments.gradcheck_study._sweep import EXTENTS, FAULT_SIZES, faulty_pairs

_SETS = {
    "development": _development_pairs.PAIRS,
    "later": _later_pairs.PAIRS,
    "cast": _cast_pairs.PAIRS,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Compare the harness with allclose, torch's gradcheck and JAX's check_grads."""

    out: Path = Path("runs/gradcheck_study")
    """Folder for the results. metrics.jsonl has one line for each trial."""
    seeds: int = 5
    """The number of random draws of each pair's inputs."""
    sweep_seeds: int = 3
    """The number of draws at each size of fault, for the figure."""
    seed: int = 0
    """The seed of the first draw."""
    quick: bool = False
    """Run only a few pairs and one draw, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "seeds", "sweep_seeds")


def main(settings: Settings) -> None:
    folder = RunFolder(settings.out, settings)
    counts = (1, 1) if settings.quick else (settings.seeds, settings.sweep_seeds)
    seeds, sweep_seeds = (range(settings.seed, settings.seed + count) for count in counts)
    results: dict[str, Any] = {}
    for name, pairs in _SETS.items():
        chosen = pairs[:2] + pairs[-2:] if settings.quick else pairs
        results[name] = _count_alarms(name, chosen, seeds, folder)
        print_table(
            f"The {name} pairs: {len(chosen) // 2} faulty and as many correct, {len(seeds)} draws each",
            ("method", "faults caught", "false alarms", "median evaluations, correct", "faulty"),
            [
                (
                    method,
                    f"{r['caught']} / {r['trials']}",
                    f"{r['false_alarms']} / {r['trials']}",
                    *map(str, r["evaluations"].values()),
                )
                for method, r in results[name].items()
            ],
        )
    results["detection"] = _sweep(FAULT_SIZES[::6] if settings.quick else FAULT_SIZES, sweep_seeds)
    folder.finish(results, _draw(results["detection"]))


def _count_alarms(name: str, pairs: list[Pair], seeds: range, folder: RunFolder) -> dict[str, Any]:
    trials: dict[str, dict[bool, list[Any]]] = {method: {False: [], True: []} for method in METHODS}
    for pair in progress(pairs, f"The {name} pairs"):
        for seed, (method, checker) in itertools.product(seeds, METHODS.items()):
            if trial := checker.run(pair, seed):
                trials[method][pair.faulty].append(trial)
                folder.log(
                    pairs=name,
                    pair=pair.name,
                    faulty=pair.faulty,
                    method=method,
                    seed=seed,
                    **trial._asdict(),
                )
    return {
        method: {
            "trials": len(by_truth[True]),
            "caught": sum(trial.alarm for trial in by_truth[True]),
            "false_alarms": sum(trial.alarm for trial in by_truth[False]),
            "evaluations": {
                label: statistics.median_low(trial.evaluations for trial in by_truth[faulty])
                for label, faulty in (("correct", False), ("faulty", True))
            },
        }
        for method, by_truth in trials.items()
    }


def _sweep(sizes: tuple[float, ...], seeds: range) -> dict[str, Any]:
    shares: dict[str, Any] = {extent: {method: [] for method in METHODS} for extent in EXTENTS}
    for extent, size in progress(list(itertools.product(EXTENTS, sizes)), "Sizes of fault"):
        pairs = faulty_pairs(extent, size)
        for method, checker in METHODS.items():
            trials = filter(None, itertools.starmap(checker.run, itertools.product(pairs, seeds)))
            shares[extent][method].append(statistics.fmean(trial.alarm for trial in trials))
    return {"sizes": sizes, "share_flagged": shares}


def _draw(detection: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(EXTENTS), sharey=True)
    labels = [f"{size:.0e}"[2:].replace("-0", "-") for size in detection["sizes"]]
    for axes, (extent, shares) in zip(panels, detection["share_flagged"].items(), strict=True):
        image = axes.imshow(list(shares.values()), vmin=0, vmax=1, cmap="Blues", aspect="auto")
        axes.set_xticks(range(len(labels)), labels)
        axes.set_yticks(range(len(shares)), shares)
        axes.set(title=f"A fault in {extent}", xlabel="log10 of the relative fault")
    figure.colorbar(image, ax=panels, label="share of trials flagged")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
