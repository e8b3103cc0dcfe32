"""Runs the harness and allclose on the faulty and the fixed version of each reported bug."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import torch
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, run_script
from experiments.known_bugs._bug import Bug, Trial
from experiments.known_bugs._sharding import RANKS

Kind = Literal["lengths", "padding", "caches", "converters", "kernels", "training", "sharding"]
CHECKERS = ("harness", "allclose")

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Count the publicly reported bugs that the plainest check finds, beside allclose."""

    out: Path = Path("runs/known_bugs")
    """Folder for the results. metrics.jsonl has one line for each bug."""
    kinds: tuple[Kind, ...] = get_args(Kind)
    """The kinds of bug to run. Kernels need Triton."""
    seed: int = 0
    """The seed of the weights and the examples."""
    quick: bool = False
    """Run one bug of each of the first three kinds."""

    def __post_init__(self) -> None:
        if not self.kinds:
            raise ValueError("--kinds is empty; name at least one")


def main(settings: Settings) -> None:
    jax.config.update("jax_num_cpu_devices", RANKS)
    folder = RunFolder(settings.out, settings)
    kinds, each = (settings.kinds[:3], 1) if settings.quick else (settings.kinds, None)
    # Imported by kind, so that the others run without Triton.
    bugs = [
        (kind, bug)
        for kind in kinds
        for bug in import_module(f"experiments.known_bugs._{kind}").BUGS[:each]
    ]
    for kind, bug in progress(bugs, "Bugs"):
        folder.log(kind=kind, **_judge(bug, settings.seed))
    rows = folder.records()
    totals = {checker: _totals(rows, checker) for checker in CHECKERS}
    _print(rows, totals)
    folder.finish({"bugs": len(rows), **totals}, _figure(rows))


def _judge(bug: Bug, seed: int) -> Row:
    verdicts, fails = [], []
    for faulty in (True, False):
        torch.manual_seed(seed)
        trial = bug.trial(faulty)
        verdicts.append(_verdict(trial, bug.name))
        fails.append(trial.allclose_fails())
    return {
        "bug": bug.name,
        "link": bug.link,
        "call": trial.check.func.__name__,
        "faulty": verdicts[0],
        "fixed": verdicts[1],
        "harness": {
            "found": verdicts[0] in ("differ", "precision"),
            "false_alarm": verdicts[1] != "agree",
        },
        "allclose": {"found": fails[0], "false_alarm": fails[1]},
    }


def _verdict(trial: Trial, name: str) -> str:
    try:
        return trial.check().verdict
    except Exception as error:  # a check that breaks has found nothing, and the others still count
        print(f"{name}: the harness raised {error!r}", file=sys.stderr)
        return "raised"


def _totals(rows: list[Row], checker: str) -> dict[str, float]:
    found, alarms = (sum(row[checker][key] for row in rows) for key in ("found", "false_alarm"))
    return {"found": found, "share_found": found / len(rows), "false_alarms": alarms}


def _print(rows: list[Row], totals: dict[str, dict[str, float]]) -> None:
    columns = "bug", "kind", "call", "faulty", "fixed"
    print_table(
        "The harness's verdicts, and whether allclose found the bug",
        (*columns, "allclose"),
        [
            (*(row[name] for name in columns), "found" if row["allclose"]["found"] else "missed")
            for row in rows
        ],
    )
    print_table(
        f"Of {len(rows)} bugs",
        ("checker", "found", "share", "false alarms"),
        [
            (checker, str(own["found"]), f"{own['share_found']:.0%}", str(own["false_alarms"]))
            for checker, own in totals.items()
        ],
    )


def _figure(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    kinds = {row["kind"]: [x for x in rows if x["kind"] == row["kind"]] for row in rows}
    for shift, checker in zip((-0.2, 0.2), CHECKERS, strict=True):
        shares = [_totals(own, checker)["share_found"] for own in kinds.values()]
        axes.bar([at + shift for at in range(len(kinds))], shares, 0.4, label=checker)
    axes.set_xticks(range(len(kinds)), [f"{kind} ({len(own)})" for kind, own in kinds.items()])
    axes.set_ylabel("share of bugs found")
    figure.legend(loc="outside upper center", ncols=len(CHECKERS))
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
