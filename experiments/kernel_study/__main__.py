"""Checks real kernels, faults planted in them, opaque 16-bit code, and torch's own operators."""

import itertools
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from matplotlib.figure import Figure

import parity
from experiments._editing import edited
from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.kernel_study import _opaque, _operators
from experiments.kernel_study._faults import FAULTS
from experiments.kernel_study._peers import TOLERANCES, allclose_fails, opcheck_fails
from experiments.kernel_study._subjects import SUBJECTS, inputs_of

Part = Literal["right", "faults", "opaque", "operators"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Compare the harness with allclose, opcheck and gradcheck on kernels."""

    out: Path = Path("runs/kernel_study")
    """Folder for the results. metrics.jsonl has one line for each trial."""
    packages: Path = Path("build/kernels")
    """A folder with the packages of requirements.txt. `make kernel-study` installs them."""
    parts: tuple[Part, ...] = ("right", "faults", "opaque", "operators")
    """The parts to run."""
    samples: int = 2
    """The number of samples of each of torch's operators."""
    seed: int = 0
    """The seed of the kernels' inputs."""
    quick: bool = False
    """Run a few cases of each part, in about a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "samples")


def main(settings: Settings) -> None:
    if not (settings.packages / "liger_kernel").is_dir():
        raise ValueError(f"{settings.packages} has no liger_kernel; run `make kernel-study`")
    sys.path.append(str(settings.packages.resolve()))
    folder = RunFolder(settings.out, settings)
    parts = {"right": _right, "faults": _faults, "opaque": _sixteen_bits, "operators": _torchs_own}
    results: dict[str, Any] = {name: parts[name](settings, folder) for name in settings.parts}
    for name, counts in results.items():
        print_table(name, ("what", "count"), [(what, str(n)) for what, n in counts.items()])
    figure = Figure(figsize=(8, 4), layout="constrained")
    faults = results.get("faults", {})
    figure.subplots().barh(list(faults), list(faults.values()))
    folder.finish(results, figure)


def _trial(name: str, module: ModuleType, dtype: str, seed: int) -> tuple[parity.Report, Any]:
    subject = SUBJECTS[name]
    args = inputs_of(subject, dtype, seed)
    pair = subject.reference, partial(subject.call, module)
    report = parity.compare(*pair, *args, frameworks=("torch", subject.framework))
    alarms = {"allclose": allclose_fails(*pair, args, subject.framework)}
    if subject.framework == "torch":
        alarms |= {"in Triton": True, "opcheck": opcheck_fails(*pair, args)}
    return report, alarms


def _right(settings: Settings, folder: RunFolder) -> dict[str, int]:
    counts = Counter[str]()
    cases = list(itertools.product(SUBJECTS, TOLERANCES))[:: 8 if settings.quick else 1]
    for name, dtype in progress(cases, "Right kernels"):
        report, alarms = _trial(name, import_module(SUBJECTS[name].module), dtype, settings.seed)
        outcome = f"{report.verdict} at {report.judged_at}"
        folder.log(kernel=name, dtype=dtype, outcome=outcome, **alarms)
        counts.update({"checks": 1, outcome: 1, **alarms})
    return counts


def _faults(settings: Settings, folder: RunFolder) -> dict[str, int]:
    counts = Counter[str]()
    for fault in progress(FAULTS[:: 9 if settings.quick else 1], "Faults in bfloat16"):
        module, line = edited(SUBJECTS[fault.model].module, fault, settings.out / "edited")
        report, alarms = _trial(fault.model, module, "bfloat16", settings.seed)
        is_located = bool(report.origin and line in report.origin.right.lines)
        found = {"differ": report.verdict == "differ", "with the line": is_located, **alarms}
        folder.log(kernel=fault.model, fault=fault.name, held_out=fault.held_out, **found)
        group = "held out" if fault.held_out else "development"
        counts.update({f"{group}: {what}": int(x) for what, x in {"faults": 1, **found}.items()})
    return counts


def _sixteen_bits(settings: Settings, folder: RunFolder) -> dict[str, int]:
    counts = Counter[str]()
    for name, factor in progress(list(_opaque.FACTORS.items()), "Opaque code"):
        draws = 2 if settings.quick else 200 if factor == 1 else 20
        for compared, checked in _opaque.verdicts(factor, draws):
            folder.log(gradient=name, compare=compared, check_gradients=checked)
            counts.update([f"{name}, compare: {compared}", f"{name}, check_gradients: {checked}"])
    return counts


def _torchs_own(settings: Settings, folder: RunFolder) -> dict[str, int]:
    found = list(_operators.verdicts(settings.samples, 40 if settings.quick else 1))
    for name, verdict in found:
        folder.log(operator=name, verdict=verdict)
    counts = Counter(
        verdict if verdict == "agree" else f"{verdict}: {name}" for name, verdict in found
    )
    return {"operators": len(dict(found)), "samples": len(found), **counts}


if __name__ == "__main__":
    run_script(Settings, main)
