"""Runs each case, and compares the harness's verdict with the expected one."""

import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from typing import Any

from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, run_script
from experiments.real_ports._running import (
    Settings,
    chosen_cases,
    run_subject,
    use_own_transformers,
)

_MAX_WORKERS = 8


def main(settings: Settings) -> None:
    sys.path.insert(0, str(settings.packages.resolve()))  # the workers inherit this
    versions = [one.version for one in metadata.distributions(name="transformers")]
    if not (versions and versions[0].startswith("4.")):
        raise ValueError(
            "this needs transformers 4.57, the last with Flax models; run `make real-ports`"
        )
    # The models are so small that compiling is most of the work.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if metadata.version("jaxlib").startswith("0.10."):  # later versions abort on this flag
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    subjects = list(dict.fromkeys(case.subject for case in chosen_cases(settings)))
    folder = RunFolder(settings.out, settings)
    results: dict[str, Any] = {}
    from experiments.real_ports._unreached import DECODERS  # which imports transformers

    for start in None, partial(use_own_transformers, settings):
        chosen = [subject for subject in subjects if (subject in DECODERS) == bool(start)]
        workers = max(min(os.cpu_count() or 1, len(chosen), _MAX_WORKERS), 1)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start) as pool:
            for finished in pool.map(partial(run_subject, settings), chosen):
                results |= finished
                for name, result in finished.items():
                    folder.log(case=name, **result)

    columns = ("truth", "verdict", "judged_at", "place", "cause")
    rows = [(name, *(result[key] for key in columns)) for name, result in results.items()]
    print_table(
        "Ports that other people wrote", ("pair", *(c.replace("_", " ") for c in columns)), rows
    )
    _print_located_faults(results)
    folder.finish(results, _draw(results))
    if wrong := [name for name, result in results.items() if not result["borne_out"]]:
        sys.exit(f"Unexpected verdicts: {'; '.join(wrong)}")


def _print_located_faults(results: dict[str, Any]) -> None:
    rows = []
    for truth, held_out in itertools.product(("planted", "unreached"), (False, True)):
        planted = {
            name: result
            for name, result in results.items()
            if result["planted_line"] and (result["truth"], result["held_out"]) == (truth, held_out)
        }
        found = sum(result["verdict"] == "differ" for result in planted.values())
        missed = [name for name, result in planted.items() if not result["is_placed"]]
        label = f"{truth}, {'held out' if held_out else 'development'}"
        if planted:
            counts = len(planted), found, len(planted) - len(missed)
            rows.append((label, *map(str, counts), "; ".join(missed)))
    if rows:
        header = "set", "faults", "differ", "located", "not located"
        print_table("Faults whose line is among the origin's four", header, rows)


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for truth, marker in {"right": "o", "planted": "x", "unreached": "+", "real": "s"}.items():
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
