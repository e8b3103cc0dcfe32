"""Trains each variant, and measures its accuracy against the number of pairs and the distance."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.associative_recall import _jax_model, _torch_model
from experiments.associative_recall._task import VALUES, draw_batch

_MEMORY: dict[str, Any] = {"chunk_size": 16, "hidden": 128, "depth": 2}
_VARIANTS: dict[str, dict[str, Any] | None] = {
    "no-memory": None,
    "memory": _MEMORY,
    "depth-1": _MEMORY | {"depth": 1},
    "depth-3": _MEMORY | {"depth": 3},
    "no-momentum": _MEMORY | {"momentum": False},
    "no-decay": _MEMORY | {"decay": False},
}
_LEARNERS: dict[str, Any] = {"torch": _torch_model.Learner, "jax": _jax_model.Learner}
_PAIRS, _GAP, _SLACK = 16, 32, 16  # in training
_SWEEPS = {"pairs": (4, 16, 32, 64, 128), "gap": (32, 128, 512, 2048, 8192)}
_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Learn to recall values whose keys lie far outside a convolution's window of 4 tokens."""

    out: Path = Path("runs/associative_recall")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    """The framework to train in."""
    variants: tuple[str, ...] = tuple(_VARIANTS)
    """Which models to train."""
    steps: int = 800
    """Training steps for each variant."""
    lr: float = 0.01
    """The peak learning rate, between a linear warmup and a linear decay."""
    seed: int = 0
    quick: bool = False
    """Two variants and a few steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "lr")
        if not self.variants or set(self.variants) - set(_VARIANTS):
            raise ValueError(f"--variants is {self.variants}; choose from {', '.join(_VARIANTS)}")


def main(settings: Settings) -> None:
    sweeps: dict[str, tuple[int, ...]] = dict(_SWEEPS)
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 20), variants=settings.variants[:2])
        sweeps = {"pairs": (_PAIRS,), "gap": (_GAP,)}
    folder, results = RunFolder(settings.out, settings), {}
    for name in settings.variants:
        learner = _train(settings, folder, name)
        results[name] = {"accuracy": _accuracy(learner, settings.seed)} | {
            axis: {size: _accuracy(learner, settings.seed, **{axis: size}) for size in sizes}
            for axis, sizes in sweeps.items()
        }
    for axis, sizes in sweeps.items():
        print_table(
            f"Accuracy by {axis} (chance {1 / VALUES:.3f})",
            ("variant", *map(str, sizes)),
            [(name, *(f"{x:.3f}" for x in _curve(found, axis))) for name, found in results.items()],
        )
    folder.finish(results, _draw(results, sweeps))


def _train(settings: Settings, folder: RunFolder, name: str) -> Any:
    torch.manual_seed(settings.seed)
    learner = _LEARNERS[settings.backend](_torch_model.Model(_VARIANTS[name]))
    rng = np.random.default_rng([settings.seed, 0])
    for step in progress(range(settings.steps), name):
        fraction = (step + 0.5) / settings.steps
        lr = settings.lr * min(fraction / 0.1, (1 - fraction) / 0.9)
        loss = learner.step(draw_batch(rng, _ROWS, _PAIRS, _GAP, _SLACK), lr)
        folder.log(variant=name, step=step, loss=loss)
    return learner


def _accuracy(learner: Any, seed: int, pairs: int = _PAIRS, gap: int = _GAP) -> float:
    """On 64 fresh sequences, the same for every variant."""
    rng = np.random.default_rng([seed, 1])
    batches = (draw_batch(rng, _ROWS // 2, pairs, gap) for _ in range(4))
    return float(np.mean([learner.predict(batch) == batch.answers for batch in batches]))


def _curve(found: Any, axis: str) -> list[float]:
    return list(found[axis].values())


def _draw(results: dict[str, Any], sweeps: dict[str, tuple[int, ...]]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    trained = {"pairs": _PAIRS, "gap": _GAP + _SLACK}
    for axes, (axis, sizes) in zip(figure.subplots(1, 2), sweeps.items(), strict=True):
        for name, found in results.items():
            axes.semilogx(sizes, _curve(found, axis), "o-", label=name, base=2)
        axes.axvline(trained[axis], color="grey", linestyle=":", label="most in training")
        axes.set(xlabel=axis, ylabel="accuracy", ylim=(0, 1.03))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
