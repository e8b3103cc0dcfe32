"""Chooses the cases and runs them. A worker process cannot import this from `__main__`."""

import gc
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import parity
from experiments.real_ports._case import Case, Line

_QUICK = {
    ("Llama", "float32, no names"),
    ("Llama", "wrong epsilon, bfloat16"),
    ("Llama", "rope_theta=500000"),
    ("Llama", "edited, sine and cosine"),
    ("AdamW", "float32"),
    ("NAdam", "float32"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Compare transformers' PyTorch models with its Flax ones, and torch with Equinox, Haiku and optax."""

    out: Path = Path("runs/real_ports")
    """Folder for the results, with one HTML report for each case."""
    packages: Path = Path("build/real_ports")
    """Where `make real-ports` puts transformers 4.57. Not needed if that version is installed."""
    only: tuple[str, ...] = ()
    """The models and optimizers to run, such as Bert Muon. By default all."""
    match: str = ""
    """Run only the variants whose name contains this text, such as "no names"."""
    right_only: bool = False
    """Run only the right ports, to look for false alarms with another seed."""
    seed: int = 0
    quick: bool = False
    """A few cases of one model and two optimizers."""


def use_own_transformers(settings: Settings) -> None:
    """For a worker that runs the decoders, whose originals are in transformers 5."""
    sys.path.remove(str(settings.packages.resolve()))


def run_subject(settings: Settings, subject: str) -> dict[str, Any]:
    """Run the cases of one model or optimizer in one process, so that they share compiled code."""
    results = {}
    for case in (case for case in chosen_cases(settings) if case.subject == subject):
        gc.collect()
        gc.freeze()  # else every full collection walks all that the frameworks have made
        name, start = f"{case.subject}, {case.variant}", time.perf_counter()
        outcome = case.run()
        report, line = outcome if isinstance(outcome, tuple) else (outcome, None)
        report.title = name
        report.save_html(settings.out / f"{name.replace(', ', '-').replace(' ', '_')}.html")
        results[name] = _result(case, report, line) | {"seconds": time.perf_counter() - start}
        print(f"{name}: {report.verdict}", file=sys.stderr, flush=True)
    return results


def chosen_cases(settings: Settings) -> list[Case]:
    from experiments.real_ports._layers import layer_cases
    from experiments.real_ports._models import FAMILIES, model_cases, scanned_cases
    from experiments.real_ports._optimizers import optimizer_cases
    from experiments.real_ports._unreached import DECODERS, decoder_cases

    sources = settings.out / "sources"
    cases = [case for name in FAMILIES for case in model_cases(name, settings.seed, sources)]
    cases += [*scanned_cases(settings.seed, sources), *layer_cases(settings.seed)]
    cases += [case for name in DECODERS for case in decoder_cases(name, settings.seed, sources)]
    cases += optimizer_cases(settings.seed)
    cases = [case for case in cases if settings.match in case.variant]
    cases = [case for case in cases if case.truth == "right" or not settings.right_only]
    subjects = {case.subject.lower(): case.subject for case in cases}
    if unknown := [name for name in settings.only if name.lower() not in subjects]:
        raise ValueError(f"--only has {unknown[0]!r}; choose from {', '.join(subjects.values())}")
    if settings.only:
        return [case for case in cases if case.subject.lower() in map(str.lower, settings.only)]
    return [case for case in cases if not settings.quick or case[:2] in _QUICK]


def _result(case: Case, report: parity.Report, line: Line | None) -> dict[str, Any]:
    location = f"step {report.first_step}" if report.first_step else report.first_divergence
    causes = [*report.hints, *([f"In the source: {case.reason}."] if case.reason else [])]
    return {
        "truth": case.truth,
        "verdict": report.verdict,
        "borne_out": case.is_expected(report),
        "judged_at": report.judged_at,
        "place": "the top module" if location == "" else location or "",
        "lines": report.origin and report.origin.right.lines,
        "direction": report.origin and report.origin.direction,
        "origins": len(report.origins),
        "planted_line": line,
        "is_placed": line and bool(report.origin and line in report.origin.right.lines),
        "held_out": case.held_out,
        "cause": " ".join(causes),
        "hints": report.hints,
        "notes": report.notes,
        "untested": report.untested,
        "error": report.worst and report.worst.error,
        "excess": report.worst and min(report.worst.excess, 1e20),
    }
