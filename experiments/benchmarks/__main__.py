"""Runs every benchmark, each in a process of its own, and prints one table of their ratios."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments._run import RunFolder, hardware, run_script
from experiments.benchmarks import NAMES, size_flags
from experiments.benchmarks._report import draw_bars
from twinspec.files import read_json

_SIDES = ("torch", "jax")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Run all benchmarks, and print one table of their ratios."""

    out: Path = Path("runs/benchmarks")
    """Folder for the results. Each benchmark gets one inside it."""
    seed: int = 0
    quick: bool = False
    """Tiny sizes, to see that it runs. The ratios then mean nothing."""


def main(settings: Settings) -> None:
    folder, rows = RunFolder(settings.out, settings), []
    results: dict[str, Any] = {}
    for name in NAMES:
        flags = ["--out", str(settings.out / name), "--seed", str(settings.seed)]
        flags += size_flags(name, quick=settings.quick)
        subprocess.run([sys.executable, "-m", f"{__package__}.{name}", *flags], check=True)
        found = read_json(settings.out / name / "summary.json")["results"]
        ratios: dict[str, Any] = {
            side: found[side]["ratios"] if side in found else {} for side in _SIDES
        }
        folder.log(benchmark=name, **ratios)
        results |= {f"{name}, {side}": {"ratios": ratios[side]} for side in _SIDES if ratios[side]}
        for label in ratios["torch"] | ratios["jax"]:
            cells = [
                f"{ratios[side][label]:.2f}" if label in ratios[side] else "" for side in _SIDES
            ]
            rows.append([f"`{name}`", label, *cells])
    machine = hardware()
    print(f"Measured on {machine['gpu'] or machine['cpu']}, with {machine['cores']} CPU cores.\n")
    for row in ["Benchmark", "Ratio", "torch", "JAX"], ["---"] * 4, *rows:
        print(f"| {' | '.join(row)} |")
    folder.finish(results, draw_bars(results, "ratios"))


if __name__ == "__main__":
    run_script(Settings, main)
