"""Caches a teacher, trains the draft head on each objective, and reports held-out acceptance."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments._text import read_text
from experiments.distill_draft._acceptance import measure_acceptance
from experiments.distill_draft._data import DRAFT_LENGTH, build_corpus
from experiments.distill_draft._head import Trainer, initial_state, rate_at
from experiments.distill_draft._jax_trainer import JaxTrainer
from experiments.distill_draft._torch_trainer import TorchTrainer

Objective = Literal["kl", "tvd", "ace", "reverse_kl", "jsd", "labels"]
_TRAINERS: dict[str, type[Trainer]] = {"torch": TorchTrainer, "jax": JaxTrainer}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Distil a head that drafts five tokens from one hidden state of a language model."""

    out: Path = Path("runs/distill_draft")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    model: str = "distilbert/distilgpt2"
    """The teacher: a causal model's name on the Hugging Face hub, or its folder."""
    text: Path | None = None
    """A UTF-8 text file. By default, Python's own reference (pydoc_data.topics)."""
    caches: Path | None = None
    """Where teacher caches are kept and reused. By default, inside --out."""
    objectives: tuple[Objective, ...] = ("kl", "tvd", "ace", "labels")
    """One training run for each, from the same weights and batches."""
    windows: int = 320
    """The most windows of the text to use: 80% to train, 10% to validate, 10% held out."""
    window_length: int = 128
    k: int = 20
    """Tokens that the cache keeps at each position."""
    rank: int = 64
    """Of the Markov bias."""
    steps: int = 160
    batch_size: int = 64
    """Anchors in a step, each with five drafted positions."""
    rate: float = 0.02
    """Adam's peak learning rate."""
    evaluate_on: Literal["held_out", "validation"] = "held_out"
    """Choose validation while tuning."""
    evaluation_anchors: int = 768
    seed: int = 0
    quick: bool = False
    """A few steps on a little text, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "k", "steps", "batch_size", "rate", "evaluation_anchors")
        if self.window_length <= DRAFT_LENGTH + 1:
            raise ValueError(f"--window-length must be above {DRAFT_LENGTH + 1}")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(
            settings,
            windows=20,
            window_length=48,
            rank=8,
            steps=12,
            batch_size=12,
            evaluation_anchors=48,
        )
    text = read_text(settings.text)
    folder = RunFolder(settings.out, settings)
    corpus = build_corpus(
        text,
        settings.model,
        windows=settings.windows,
        length=settings.window_length,
        k=settings.k,
        caches=settings.caches or settings.out / "teacher_caches",
    )
    rng = np.random.default_rng(settings.seed)
    start, frozen = initial_state(corpus, rank=settings.rank, rng=rng)
    batches = np.resize(
        rng.permutation(corpus.anchors("train")), (settings.steps, settings.batch_size, 2)
    )
    unseen = rng.permutation(corpus.anchors(settings.evaluate_on))[: settings.evaluation_anchors]

    results = {"untrained": measure_acceptance(start, frozen, corpus, unseen)}
    curves: dict[str, list[float]] = {}
    for objective in dict.fromkeys(settings.objectives):
        trainer = _TRAINERS[settings.backend](start, frozen, objective)
        curves[objective] = []
        for step, anchors in enumerate(progress(batches, f"Training on {objective}")):
            loss = trainer.step(corpus.batch(anchors), rate_at(step, settings.steps, settings.rate))
            curves[objective].append(loss)
            folder.log(objective=objective, step=step, loss=loss)
        results[objective] = measure_acceptance(trainer.weights(), frozen, corpus, unseen)

    print_table(
        f"Acceptance on {settings.evaluate_on.replace('_', '-')} text, by draft position",
        ("trained on", *map(str, range(1, DRAFT_LENGTH + 1)), "accepted length"),
        [
            (
                name,
                *(f"{value:.3f}" for value in (*result["acceptance"], result["accepted_length"])),
            )
            for name, result in results.items()
        ],
    )
    folder.finish(results, _draw(curves, results))


def _draw(curves: dict[str, list[float]], results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, acceptance_axes = figure.subplots(1, 2)
    positions = range(1, DRAFT_LENGTH + 1)
    for name, result in results.items():
        label = f"{name} (length {result['accepted_length']:.2f})"
        (line,) = acceptance_axes.plot(positions, result["acceptance"], "o-", label=label)
        if name in curves:
            loss_axes.plot(np.divide(curves[name], curves[name][0]), color=line.get_color())
    loss_axes.set(xlabel="step", ylabel="training loss over its first value")
    acceptance_axes.set(
        xlabel="draft position", ylabel="acceptance rate", xticks=positions, ylim=(0, None)
    )
    acceptance_axes.legend()
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
