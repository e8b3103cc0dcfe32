"""Trains twice, the second time with one role's learning rate far too high, and draws both runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments._text import read_text
from experiments.slab_dynamics import _jax_run, _torch_run
from experiments.slab_dynamics._weights import initial_weights

_BACKENDS = {"torch": _torch_run.train, "jax": _jax_run.train}
_WIDTH, _LENGTH, _BATCH = 64, 64, 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Plot a transformer's update ratios, in a healthy run and with one learning rate too high."""

    out: Path = Path("runs/slab_dynamics")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    text: Path | None = None
    """A UTF-8 text file. By default, Python's own reference (pydoc_data.topics)."""
    slabs: int = 4
    steps: int = 400
    rate: float = 2e-3
    """The base learning rate."""
    role: Literal["embedding", "attn", "mlp", "norm", "head"] = "attn"
    """The role whose learning rate is too high in the second run."""
    factor: float = 100.0
    """The factor on that role's learning rate in the second run."""
    seed: int = 0
    quick: bool = False
    """Two slabs and a few steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "slabs", "steps", "rate", "factor")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, slabs=2, steps=12)
    text = np.frombuffer(read_text(settings.text).encode(), np.uint8).astype(np.int64)
    if len(text) <= _LENGTH:
        raise ValueError(f"the text has {len(text)} bytes; it needs more than {_LENGTH}")
    folder = RunFolder(settings.out, settings)
    rng = np.random.default_rng(settings.seed)
    start = initial_weights(settings.slabs, _WIDTH, _LENGTH, rng)
    starts = rng.integers(len(text) - _LENGTH, size=(settings.steps, _BATCH, 1))
    batches = text[starts + np.arange(_LENGTH + 1)]

    results: dict[str, Any] = {}
    histories: dict[str, dict[str, list[float]]] = {}
    for run, factor in {"healthy": 1.0, "spoiled": settings.factor}.items():
        steps = _BACKENDS[settings.backend](
            start,
            settings.slabs,
            progress(batches, f"The {run} run"),
            lr=settings.rate,
            lr_scales={settings.role: factor},
        )
        losses, history = [], histories.setdefault(run, {})
        for step, (loss, stats) in enumerate(steps):
            metrics = stats.flatten()
            folder.log(run=run, step=step, loss=loss, **metrics)
            losses.append(loss)
            for group in stats.plan:
                history.setdefault(group.name, []).append(metrics[f"update_ratio/{group.name}"])
        results[run] = {
            "final_loss": float(np.mean(losses[-10:])),
            "update_ratio": _by_role(history),
        }

    roles = list(results["healthy"]["update_ratio"])
    print_table(
        "Median update ratio by role",
        ("run", "final loss", *roles),
        [
            (run, f"{r['final_loss']:.3f}", *(f"{v:.1e}" for v in r["update_ratio"].values()))
            for run, r in results.items()
        ],
    )
    folder.finish(results, _draw(histories, results))


def _by_role(history: dict[str, list[float]]) -> dict[str, float]:
    pooled: dict[str, list[float]] = {}
    for name, ratios in history.items():
        pooled.setdefault(name.partition("/")[2], []).extend(ratios)
    return {role: float(np.median(ratios)) for role, ratios in pooled.items()}


def _draw(histories: dict[str, dict[str, list[float]]], results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (run, history) in zip(panels, histories.items(), strict=True):
        ratios = np.clip(list(history.values()), 1e-4, 1)
        image = axes.imshow(
            ratios, norm=LogNorm(1e-4, 1), cmap="magma", aspect="auto", interpolation="nearest"
        )
        axes.set_yticks(range(len(history)), list(history))
        axes.set(title=f"{run}: final loss {results[run]['final_loss']:.2f}", xlabel="step")
    figure.colorbar(image, ax=panels, label="update ratio")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
