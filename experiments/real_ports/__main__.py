"""Runs each case, and sets the harness's verdict beside what is known of the pair."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import parity
from experiments._run import RunFolder, print_table, run_script
from experiments.real_ports._case import Case

_MOST_WORKERS = 8
_QUICK = {
    ("Llama", "float32"),
    ("Llama", "wrong epsilon, bfloat16"),
    ("Llama", "rope_theta=500000"),
    ("AdamW", "float32"),
    ("NAdam", "float32"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Compare transformers' PyTorch models with its Flax ones, and torch.optim with optax."""

    out: Path = Path("runs/real_ports")
    """Folder for the results, with one HTML report for each case."""
    packages: Path = Path("build/real_ports")
    """Where `make real-ports` puts transformers 4.57. Not needed if that version is installed."""
    only: tuple[str, ...] = ()
    """The models and optimizers to run, such as Bert Muon. By default all."""
    seed: int = 0
    quick: bool = False
    """A few cases of one model and two optimizers."""


def main(settings: Settings) -> None:
    sys.path.insert(0, str(settings.packages.resolve()))  # which the workers inherit
    versions = [one.version for one in metadata.distributions(name="transformers")]
    if not (versions and versions[0].startswith("4.")):
        raise ValueError(
            "this needs transformers 4.57, the last with Flax models; run `make real-ports`"
        )
    # The models are so small that compiling is most of the work.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    subjects = list(dict.fromkeys(case.subject for case in _cases(settings)))
    folder = RunFolder(settings.out, settings)
    results: dict[str, Any] = {}
    workers = min(os.cpu_count() or 1, len(subjects), _MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for finished in pool.map(partial(_run_subject, settings), subjects):
            results |= finished
            for name, result in finished.items():
                folder.log(case=name, **result)

    columns = ("truth", "verdict", "judged_at", "place", "cause")
    rows = [(name, *(result[key] for key in columns)) for name, result in results.items()]
    print_table(
        "Ports that other people wrote", ("pair", *(c.replace("_", " ") for c in columns)), rows
    )
    folder.finish(results, _draw(results))
    if wrong := [name for name, result in results.items() if not result["borne_out"]]:
        sys.exit(f"Unexpected verdicts: {'; '.join(wrong)}")


def _run_subject(settings: Settings, subject: str) -> dict[str, Any]:
    """The cases of one model share a process, and so what is compiled."""
    results = {}
    for case in (case for case in _cases(settings) if case.subject == subject):
        name, start = f"{case.subject}, {case.variant}", time.perf_counter()
        report = case.run()
        report.title = name
        report.save_html(settings.out / f"{name.replace(', ', '-').replace(' ', '_')}.html")
        results[name] = _result(case, report) | {"seconds": time.perf_counter() - start}
        print(f"{name}: {report.verdict}", file=sys.stderr, flush=True)
    return results


def _cases(settings: Settings) -> list[Case]:
    from experiments.real_ports._models import FAMILIES, model_cases
    from experiments.real_ports._optimizers import optimizer_cases

    cases = [case for name in FAMILIES for case in model_cases(name, settings.seed)]
    cases += optimizer_cases(settings.seed)
    subjects = {case.subject.lower(): case.subject for case in cases}
    if unknown := [name for name in settings.only if name.lower() not in subjects]:
        raise ValueError(f"--only has {unknown[0]!r}; choose from {', '.join(subjects.values())}")
    if settings.only:
        return [case for case in cases if case.subject.lower() in map(str.lower, settings.only)]
    return [case for case in cases if not settings.quick or case[:2] in _QUICK]


def _result(case: Case, report: parity.Report) -> dict[str, Any]:
    place = f"step {report.first_step}" if report.first_step else report.first_divergence
    causes = [*report.hints, *([f"In the source: {case.reason}."] if case.reason else [])]
    return {
        "truth": case.truth,
        "verdict": report.verdict,
        "borne_out": case.is_borne_out_by(report),
        "judged_at": report.judged_at,
        "place": "the top module" if place == "" else place or "",
        "cause": " ".join(causes),
        "hints": report.hints,
        "notes": report.notes,
        "error": report.worst and report.worst.error,
        "excess": report.worst and min(report.worst.excess, 1e20),
    }


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for truth, marker in {"right": "o", "planted": "x", "real": "s"}.items():
        points = {
            name: (name.partition(",")[0], max(result["excess"] or 0, 1e-5))
            for name, result in results.items()
            if result["truth"] == truth
        }
        axes.semilogy(
            [x for x, _ in points.values()], [y for _, y in points.values()], marker, label=truth
        )
    axes.axhline(1, color="black", linestyle="--", linewidth=1)
    axes.tick_params("x", rotation=90)
    axes.set(ylabel="worst error / tolerance")
    figure.legend(loc="outside right upper")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
