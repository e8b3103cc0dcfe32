"""Generates a teacher's answers, trains the draft head on each objective, and decodes with the best."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments._text import read_text
from experiments.distill_draft._acceptance import measure_acceptance
from experiments.distill_draft._data import DRAFT_LENGTH, build_corpus, spread_windows
from experiments.distill_draft._decoding import Decoder
from experiments.distill_draft._head import (
    Trainer,
    initial_state,
    learning_rate_at,
    load_head,
    save_head,
)
from experiments.distill_draft._jax_trainer import JaxTrainer
from experiments.distill_draft._teacher import as_prompts, end_tokens, load_teacher
from experiments.distill_draft._timing import time_decoding
from experiments.distill_draft._torch_trainer import TorchHead, TorchTrainer

Objective = Literal["kl", "tvd", "ace", "reverse_kl", "jsd", "labels"]
_TRAINERS: dict[str, type[Trainer]] = {"torch": TorchTrainer, "jax": JaxTrainer}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Distil a draft head from a language model's own answers, save it, and decode with it."""

    out: Path = Path("runs/distill_draft")
    """Folder for the results, and for head.safetensors."""
    backend: Literal["torch", "jax"] = "torch"
    """The framework that trains the head. Decoding is always in torch."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The teacher: a causal model's name on the Hugging Face hub, or its folder."""
    text: Path | None = None
    """A UTF-8 text file to take the prompts from. By default, Python's own reference."""
    request: str = "Explain this passage:\n\n"
    """What a chat model is told before each passage. Any other model continues the passage."""
    caches: Path | None = None
    """Where the teacher's answers are kept and reused. By default, inside --out."""
    objectives: tuple[Objective, ...] = ("kl",)
    """One training run for each, from the same weights and batches."""
    windows: int = 960
    """The most passages of the text to use: 80% to train, 10% to validate, 10% held out."""
    window_length: int = 128
    """The most tokens in an answer. A passage has a fifth as many."""
    k: int = 20
    """How many of the teacher's tokens are kept at each position."""
    vocabulary: int = 4096
    """How many distinct tokens the head can draft."""
    rank: int = 64
    """The rank of the Markov bias."""
    steps: int = 800
    """Training steps for each objective."""
    batch_size: int = 128
    """Anchors in a step. An anchor is a position in an answer, after which five tokens are drafted."""
    rate: float = 0.02
    """Adam's peak learning rate."""
    evaluate_on: Literal["held_out", "validation"] = "held_out"
    """The split to report on. Choose validation while tuning."""
    evaluation_anchors: int = 1536
    """How many anchors the acceptance rate is measured on."""
    prompts: int = 8
    """How many prompts each decoding method is timed on."""
    draft_tokens: int = 3
    """How many tokens are drafted for each pass of the teacher."""
    seed: int = 0
    quick: bool = False
    """A few steps on a little text, in about a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "k", "steps", "batch_size", "rate", "evaluation_anchors")
        require_positive(self, "prompts", "draft_tokens")
        if self.window_length <= DRAFT_LENGTH + 1:
            raise ValueError(f"--window-length must be above {DRAFT_LENGTH + 1}")
        if self.vocabulary <= self.k:
            raise ValueError(f"--vocabulary must be above --k, which is {self.k}")
        if not self.objectives:
            raise ValueError("--objectives is empty")


def main(settings: Settings) -> None:
    if settings.quick:
        sizes = {"windows": 20, "window_length": 16, "rank": 8, "steps": 12, "batch_size": 12}
        settings = replace(settings, **sizes, evaluation_anchors=48, prompts=1)  # type: ignore[arg-type]
    text = read_text(settings.text)
    folder = RunFolder(settings.out, settings)
    model, tokenizer = load_teacher(settings.model)
    passages = spread_windows(text, tokenizer, settings.windows, settings.window_length // 5)
    corpus = build_corpus(
        model,
        as_prompts(tokenizer, passages, settings.request),
        length=settings.window_length,
        k=settings.k,
        ends=end_tokens(model),
        caches=settings.caches or settings.out / "teacher_caches",
    )
    rng, matrix = np.random.default_rng(settings.seed), model.get_output_embeddings().weight
    start, frozen = initial_state(
        corpus, matrix.numpy(force=True), kept=settings.vocabulary, rank=settings.rank, rng=rng
    )
    anchors, needed = corpus.anchors("train"), settings.steps * settings.batch_size
    epochs = [rng.permutation(anchors) for _ in range(-(-needed // len(anchors)))]
    batches = np.concatenate(epochs)[:needed].reshape(settings.steps, settings.batch_size, 2)
    evaluation_anchors = {
        split: rng.permutation(corpus.anchors(split))[: settings.evaluation_anchors]
        for split in ("validation", "held_out")
    }

    def evaluate(weights: Any, split: str) -> dict[str, Any]:
        return measure_acceptance(
            TorchHead(weights, frozen), matrix, corpus, evaluation_anchors[split]
        )

    results, trained = {"untrained": evaluate(start, settings.evaluate_on)}, {}
    curves: dict[str, list[float]] = {}
    for objective in dict.fromkeys(settings.objectives):
        trainer = _TRAINERS[settings.backend](start, frozen, objective)
        curves[objective] = []
        for step, batch in enumerate(progress(batches, f"Training on {objective}")):
            loss = trainer.step(
                corpus.batch(batch), learning_rate_at(step, settings.steps, settings.rate)
            )
            curves[objective].append(loss)
            folder.log(objective=objective, step=step, loss=loss)
        trained[objective] = trainer.weights()
        results[objective] = evaluate(trained[objective], settings.evaluate_on)
    _print_acceptance(results, settings.evaluate_on)

    best = max(
        trained, key=lambda name: evaluate(trained[name], "validation")["greedy_accepted_length"]
    )
    path = settings.out / "head.safetensors"
    save_head(path, trained[best], frozen, settings.model)
    head = TorchHead(*load_head(path, matrix.numpy(force=True)))
    windows = rng.permutation(corpus.windows(settings.evaluate_on))[: settings.prompts]
    decoder = Decoder(model, head, settings.draft_tokens, end_tokens(model))
    decoding = time_decoding(decoder, corpus.prompts[windows].tolist(), settings.window_length)
    _print_decoding(decoding, best)
    figure = _draw(curves, results)
    results[best]["decoding"] = decoding
    folder.finish(results, figure)


def _print_acceptance(results: dict[str, Any], split: str) -> None:
    rows = []
    for name, result in results.items():
        lengths = [result[f"{kind}accepted_length"] for kind in ("greedy_", "fresh_greedy_", "")]
        rows.append((name, *(f"{x:.3f}" for x in (*result["greedy_acceptance"], *lengths))))
    print_table(
        f"Greedy acceptance on {split.replace('_', '-')} answers, by draft position",
        (
            "trained on",
            *map(str, range(1, DRAFT_LENGTH + 1)),
            "accepted length",
            "without repeats",
            "when sampling",
        ),
        rows,
    )
    print(f"In {result['repeated_tokens']:.0%} of the drafted tokens, the teacher repeats itself.")


def _print_decoding(decoding: dict[str, Any], objective: str) -> None:
    rows = [
        (
            name,
            f"{r['tokens_per_pass']:.2f}",
            f"{1000 * r['seconds_per_token']:.1f}",
            f"{r['speed']:.2f}",
            f"{r['same_text']:.0%}",
        )
        for name, r in decoding.items()
    ]
    print_table(
        f"Greedy decoding, with the head that was trained on {objective}",
        ("method", "tokens for each pass", "ms for each token", "speed", "the teacher's text"),
        rows,
    )


def _draw(curves: dict[str, list[float]], results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, acceptance_axes = figure.subplots(1, 2)
    positions = range(1, DRAFT_LENGTH + 1)
    for name, result in results.items():
        label = f"{name} (length {result['greedy_accepted_length']:.2f})"
        (line,) = acceptance_axes.plot(positions, result["greedy_acceptance"], "o-", label=label)
        if name in curves:
            loss_axes.plot(np.divide(curves[name], curves[name][0]), color=line.get_color())
    loss_axes.set(xlabel="step", ylabel="training loss over its first value")
    acceptance_axes.set(
        xlabel="draft position", ylabel="greedy acceptance rate", xticks=positions, ylim=(0, None)
    )
    acceptance_axes.legend()
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
