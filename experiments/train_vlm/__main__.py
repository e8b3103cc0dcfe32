"""Trains a teacher, distils it into a student with a memory, and tests on held-out images."""

import importlib
import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import parity
from experiments._run import RunFolder, print_table, progress, run_script
from experiments.train_vlm._data import examples, names_only, shuffled, stacked
from experiments.train_vlm._settings import Settings
from experiments.train_vlm._teacher import ensure_teacher
from twinspec.training import OtherSideError

_TERMS = ("tokens", "distill", "memory")


def main(settings: Settings) -> None:
    if settings.quick:
        limits = {"steps": 30, "teacher_steps": 30, "batch_size": 32, "save_every": 10}
        smaller: dict[str, Any] = {
            name: min(getattr(settings, name), most) for name, most in limits.items()
        }
        settings = replace(settings, **smaller)
    is_first = settings.process == 0 and os.environ.get("RANK", "0") == "0"
    folder = RunFolder(settings.out, settings)
    teacher = ensure_teacher(settings) if is_first else {}
    with _backend(settings.backend).start(settings) as learner:
        _train(learner, settings, folder if is_first else None)
        results = _evaluate(learner, settings)
    if is_first:
        results |= {
            "teacher_accuracy": teacher[settings.split],
            "teacher_parameters": teacher["parameters"],
        }
        print_table(
            f"On the {settings.split} images",
            ("", "value"),
            [(name, f"{x:.6g}") for name, x in results.items()],
        )
        folder.finish(results, _draw(folder.records()))


def _backend(name: str) -> Any:
    return importlib.import_module(f"experiments.train_vlm._{name}_run")


def _resume(learner: Any, settings: Settings, checkpoints: Path) -> bool:
    """Each process reads the other backend's checkpoint in full, and keeps its own shards."""
    try:
        return bool(learner.resume(checkpoints, settings.fixed))
    except OtherSideError:
        other = _backend("jax" if settings.backend == "torch" else "torch").make_learner(settings)
    other.resume(checkpoints, settings.fixed)
    parity.copy_run(other, learner)
    return True


def _train(learner: Any, settings: Settings, folder: RunFolder | None) -> None:
    checkpoints = settings.out / "checkpoints"
    if _resume(learner, settings, checkpoints) and folder:
        print(f"Resuming from step {learner.steps}")
        folder.keep_metrics(learner.steps)
    batches = itertools.chain.from_iterable(itertools.repeat(learner.loader))
    last = min(settings.stop_at or settings.steps, settings.steps)
    steps = range(learner.steps + 1, last + 1)
    parts = settings.micro_batches
    for step in progress(steps, "student") if folder else steps:
        batch = next(batches)
        report = learner.step(
            [{key: x[n::parts] for key, x in batch.items()} for n in range(parts)], stats=True
        )
        if folder:
            weights = {f"weight/{name}": float(x) for name, x in report.balance.weights.items()}
            ratios = {
                f"update_ratio/{name}": float(x.update_ratio)
                for name, x in report.stats.slabs.items()
            }
            folder.log(step=step, **report.metrics, **weights, **ratios)
        if step % settings.save_every == 0 or step == last:
            learner.save(checkpoints, settings.fixed)


def _evaluate(learner: Any, settings: Settings) -> dict[str, float]:
    def evaluate(batch: dict[str, Any]) -> Any:
        return learner.evaluate(
            {key: x[learner.loader.rank :: learner.loader.ranks] for key, x in batch.items()}
        )

    held_out = stacked(examples(settings.split))
    return {
        "steps": learner.steps,
        "final_loss": evaluate(held_out)["cross_entropy"],
        "accuracy": evaluate(names_only(held_out))["accuracy"],
        "shuffled_accuracy": evaluate(names_only(shuffled(held_out, settings.seed)))["accuracy"],
        "parameters": learner.model.parameter_counts().total,
    }


def _draw(records: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    slabs = [key for key in records[0] if key.startswith("update_ratio/")] if records else []
    panels = {
        "loss": _TERMS,
        "balancer's weight": [f"weight/{x}" for x in _TERMS],
        "update ratio": slabs,
    }
    for axes, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for key in keys:
            points = np.array([(x["step"], x[key]) for x in records]).reshape(-1, 2)
            axes.semilogy(*points.T, label=key.rpartition("/")[2], linewidth=0.8)
        axes.set(xlabel="step", ylabel=title)
        axes.legend()
    return figure


def _run_and_exit(settings: Settings) -> None:
    """gloo's workers outlive their group, and one still freeing tensors aborts Python's shutdown."""
    main(settings)
    if settings.backend == "torch" and "RANK" in os.environ:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    run_script(Settings, _run_and_exit)
