"""Trains the memory alone, and tests it on names, answers and wordings that it never trained on."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from sklearn import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments._run import RunFolder, require_positive, run_script
from experiments._text import read_text
from experiments._trainer import train
from experiments.recall._evaluation import Evaluation
from experiments.recall._facts import Facts
from experiments.recall._report import plot_results, print_results
from experiments.recall._statements import UNSEEN_STATEMENTS
from experiments.recall._wordings import TRAINING, UNSEEN, read_wordings
from torch_impl.hf import Example, MemoryCallback, MemoryModel, attach_memory, collate_examples

_SOURCES_PER_STEP = 4


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Give a frozen language model a memory, and ask it about facts that it no longer sees."""

    out: Path = Path("runs/recall")
    """Folder for the results."""
    model: str = "distilbert/distilgpt2"
    stores: tuple[str, ...] = ("neural", "slots", "adapter")
    recall: Literal["meaning", "phrase"] = "meaning"
    wordings: Path | None = None
    """Wordings of a question to test, one to a line, each with {name} and {verb} or {verbs} ("like",
    "likes"). By default, five that training never sees."""
    source_wordings: Path | None = None
    """Wordings of a fact to test, likewise, each with {answer} too. By default, five unseen ones."""
    trained: Path | None = None
    """The `model` folder of an earlier run, to test in place of training a new memory. It keeps its
    own settings."""
    rank: int = 64
    """The adapter's rank. It must exceed the number of tokens in a source's answers."""
    read_margin: float = 2.0
    """How sure the policy must be before it reads. Less gives more recall, and more false reads."""
    steps: int = 240
    lr: float = 0.003
    sources: int = 64
    """How many sources are tested, with 8 questions each. Each further wording takes a quarter as many."""
    split: Literal["validation", "test"] = "test"
    """The split of names, answers, wordings and unrelated text. Choose settings on validation."""
    sweeps: bool = True
    """Also try more facts, small changes of wording, and the source in the context."""
    seed: int = 0
    quick: bool = False
    """A few steps and sources, in about two minutes."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "lr")
        if self.sources < 2:
            raise ValueError(f"--sources is {self.sources}; a wrong memory needs 2 or more")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 48), sources=2, sweeps=False)
        settings = replace(settings, read_margin=0.0)  # so young a policy is never sure
    # A confident answer gives the other tokens denormal gradients, which halve the speed of some CPUs.
    torch.set_flush_denormal(True)
    wordings, statements = UNSEEN[settings.split], UNSEEN_STATEMENTS[settings.split]
    if settings.wordings:
        wordings = read_wordings(settings.wordings)
    if settings.source_wordings:
        statements = read_wordings(settings.source_wordings, with_answer=True)
    held_out = [*wordings, *statements]
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    base = AutoModelForCausalLM.from_pretrained(settings.model, dtype="float32")
    base.requires_grad_(False)
    folder = RunFolder(settings.out, settings)
    if settings.trained:
        model = MemoryModel.from_pretrained(base, settings.trained)
    else:
        model = attach_memory(
            base,
            settings.stores,
            rank=settings.rank,
            seed=settings.seed,
            recall=settings.recall,
            read_margin=settings.read_margin,
        )
        _train(
            model, Facts(tokenizer, "train", settings.seed, held_out), wordings, folder, settings
        )

    facts = Facts(tokenizer, settings.split, settings.seed, held_out)
    text = facts.encode(_unrelated_text(settings.split))
    tests = Evaluation(model.eval(), facts, wordings, statements, max(2, settings.sources // 4))
    results = tests.as_written(settings.sources) | tests.reworded_questions()
    results |= tests.reworded_sources() | tests.longer_answers() | tests.unknown_names()
    results |= tests.prose() | tests.perplexity(text, 16 if settings.quick else 128)
    if model.settings.recall == "meaning":
        results |= tests.mixed_policy(text)
    results |= tests.more_facts() if settings.sweeps else {"by_facts": {}}
    results["by_wording"] |= tests.small_changes() if settings.sweeps else {}
    print_results(results)
    folder.finish(results, plot_results(results))


def _train(
    model: Any, facts: Facts, unseen: list[str], folder: RunFolder, settings: Settings
) -> None:
    if not (wordings := [x for x in TRAINING if x not in unseen]):
        raise ValueError("--wordings holds every training wording, so none is left to train on")
    text = facts.encode(_unrelated_text("train"))
    size = 1 if settings.quick else _SOURCES_PER_STEP

    @torch.no_grad()
    def guess(question: list[int]) -> int:
        ids = torch.tensor([question], device=model.device)
        return int(model.base(ids, logits_to_keep=1).logits[0, -1].argmax())

    def collate(groups: list[list[Example]]) -> dict[str, Any]:
        batch = collate_examples([row for rows in groups for row in rows])
        return batch | {"loss_only": settings.recall == "meaning", "use_cache": False}

    train(
        model,
        [facts.training_rows(wordings, text, guess) for _ in range(settings.steps * size)],
        folder,
        MemoryCallback(),
        collate=collate,
        max_steps=settings.steps,
        per_device_train_batch_size=size,
        learning_rate=settings.lr,
        seed=settings.seed,
        save_strategy="no",
    )


def _unrelated_text(split: str) -> str:
    """Returns text of another kind for each split, since false reads are rare on a familiar one."""
    if split == "train":
        manual = read_text(None)
        texts = [manual[: len(manual) * 4 // 5]]
    elif split == "validation":
        names = [
            "gumbel",
            "zipf",
            "weibull",
            "pareto",
            "vonmises",
            "laplace",
            "lognormal",
            "rayleigh",
        ]
        texts = [str(inspect.getdoc(getattr(np.random.Generator, name))) for name in names]
    else:
        names = ["digits", "iris", "wine", "breast_cancer"]
        texts = [getattr(datasets, f"load_{name}")().DESCR for name in names]
    return " ".join(" ".join(texts).split())


if __name__ == "__main__":
    run_script(Settings, main)
