"""Trains the memory alone, and tests it on names, answers and wordings that it never trained on."""

import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from matplotlib.figure import Figure
from sklearn import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments._text import read_text
from experiments._trainer import print_recall, train
from experiments.recall._facts import FACTS, Facts
from experiments.recall._wordings import OTHERS, TRAINING, UNSEEN, read_wordings
from torch_impl.hf import (
    Example,
    MemoryCallback,
    attach_memory,
    collate_examples,
    evaluate_policy,
    evaluate_recall,
    score_answers,
)

_FACT_COUNTS = (16, 32, 64, 128, 256)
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
    """Wordings to test, one to a line, each with {name} and {verb} or {verbs} ("like", "likes").
    By default, five that training never sees."""
    steps: int = 160
    lr: float = 0.003
    sources: int = 64
    """How many sources are tested, with 8 questions each. Each further wording takes a quarter as many."""
    split: Literal["validation", "test"] = "test"
    """The split of names, answers, wordings and unrelated text. Choose settings on validation."""
    sweeps: bool = True
    """Also try more facts, small changes of wording, and the source in the context."""
    seed: int = 0
    quick: bool = False
    """A few steps and sources, in about a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "lr")
        if self.sources < 2:
            raise ValueError(f"--sources is {self.sources}; a wrong memory needs 2 or more")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 24), sources=2, sweeps=False)
    # A confident answer gives the other tokens denormal gradients, which halve the speed of some CPUs.
    torch.set_flush_denormal(True)
    unseen = read_wordings(settings.wordings) if settings.wordings else UNSEEN[settings.split]
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    base = AutoModelForCausalLM.from_pretrained(settings.model, dtype="float32")
    base.requires_grad_(False)
    model = attach_memory(base, settings.stores, seed=settings.seed, recall=settings.recall)
    folder = RunFolder(settings.out, settings)
    _train(model, Facts(tokenizer, "train", settings.seed, unseen), unseen, folder, settings)

    facts = Facts(tokenizer, settings.split, settings.seed, unseen)
    sources = max(2, settings.sources // 4)
    results = _evaluate(model, facts.questions(settings.sources), each_store=True)
    print_recall(results)
    reworded = {wording: facts.questions(sources, wording=wording) for wording in unseen}
    by_wording: dict[str, Any] = {
        wording: evaluate_recall(model, questions, each_store=False) | {"in_context": None}
        for wording, questions in progress(reworded.items(), "unseen wordings")
    }
    by_memory = {
        kind: statistics.fmean(x["exact_match"][kind] for x in by_wording.values())
        for kind in ("correct", "empty", "wrong")
    }
    results |= {"reworded": by_memory["correct"], "reworded_by_memory": by_memory}
    text = facts.encode(_unrelated_text(settings.split))
    results["perplexity"] = _perplexity(
        model, facts.passages(text, sources, 16 if settings.quick else 128, 1)
    )
    if settings.recall == "meaning":
        for name, ending in ("mixed_policy", "."), ("mixed_policy_without_stops", ""):
            related = [x for w in unseen for x in facts.questions(sources // 2, FACTS, w, ending)]
            results[name] = _mixed_policy(model, related, facts, text)
    results |= {"by_facts": {}, "by_wording": by_wording}
    if settings.sweeps:
        for size in progress(_FACT_COUNTS, "more facts"):
            questions = facts.questions(max(2, min(sources, 16 * sources // size)), size)
            results["by_facts"][size] = _evaluate(model, questions)
        for name, wording in progress(OTHERS.items(), "other wordings"):
            by_wording[name] = _evaluate(model, facts.questions(sources, wording=wording))
    _print(results)
    folder.finish(results, _plot(results))


def _train(
    model: Any, facts: Facts, unseen: list[str], folder: RunFolder, settings: Settings
) -> None:
    if not (wordings := [x for x in TRAINING if x not in unseen]):
        raise ValueError("--wordings holds every training wording, so none is left to train on")
    text = facts.encode(_unrelated_text("train"))
    size = 1 if settings.quick else _SOURCES_PER_STEP

    def collate(groups: list[list[Example]]) -> dict[str, Any]:
        batch = collate_examples([row for rows in groups for row in rows])
        return batch | {"loss_only": settings.recall == "meaning", "use_cache": False}

    train(
        model,
        [facts.training_rows(wordings, text) for _ in range(settings.steps * size)],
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
    """Returns part of Python's reference manual, or for the test, scikit-learn's dataset notes."""
    if split == "test":
        loaders = (
            datasets.load_digits,
            datasets.load_iris,
            datasets.load_wine,
            datasets.load_breast_cancer,
        )
        text = " ".join(load().DESCR for load in loaders)
    else:
        text = read_text(None)
        text = text[: len(text) * 4 // 5] if split == "train" else text[len(text) * 4 // 5 :]
    return " ".join(text.split())


def _evaluate(model: Any, questions: list[Example], each_store: bool = False) -> dict[str, Any]:
    """Adds `in_context`: the base model with the source in the prompt, on up to 128 questions."""
    metrics = evaluate_recall(model, questions, each_store=each_store)
    seen = [
        Example.answering([*x.source_ids, *x.input_ids[:-1]], x.input_ids[-1:])
        for x in questions[: 16 * FACTS]
    ]
    fits = max(len(x.input_ids) for x in seen) <= model.config.max_position_embeddings
    return metrics | {"in_context": score_answers(model.base, seen) if fits else None}


def _perplexity(model: Any, passages: list[Example]) -> dict[str, float]:
    with_memory = evaluate_recall(model, passages, each_store=False, batch_size=4)["nll"]["correct"]
    without_memory = score_answers(model.base, passages)["nll"]
    return {"base": math.exp(without_memory), "with_memory": math.exp(with_memory)}


def _mixed_policy(
    model: Any, related: list[Example], facts: Facts, text: list[int]
) -> dict[str, Any]:
    """Evaluates on equal numbers of tokens with the correct memory, a wrong one, and other text."""
    tokens = sum(label >= 0 for label in related[0].labels)
    others = facts.passages(text, tokens * len(related) // FACTS, 16, 16 - FACTS)
    misplaced = [
        replace(x, source_ids=others[index // FACTS].source_ids) for index, x in enumerate(related)
    ]
    return evaluate_policy(model, [*related, *misplaced, *others])


def _print(results: dict[str, Any]) -> None:
    metrics = {f"{FACTS} facts": results} | {
        f"{n} facts": x for n, x in results["by_facts"].items()
    }
    rows = [
        (
            name,
            *(f"{x['exact_match'][kind]:.3f}" for kind in ("correct", "wrong")),
            f"{x['nll']['correct']:.3f}",
            *(
                f"{x['in_context'][m]:.3f}" if x["in_context"] else ""
                for m in ("exact_match", "nll")
            ),
        )
        for name, x in (metrics | results["by_wording"]).items()
    ]
    header = "", "memory: exact", "wrong memory", "NLL", "context: exact", "NLL"
    print_table(f"Exact match on unseen wordings: {results['reworded']:.3f}", header, rows)
    perplexity = results["perplexity"]
    print_table("Perplexity", list(perplexity), [[f"{x:.2f}" for x in perplexity.values()]])
    if policy := results.get("mixed_policy"):
        rows = [
            (x, f"{policy['actions'][x]:.3f}", f"{y:.3f}")
            for x, y in policy["fixed_regret"].items()
        ]
        rows.append(("the policy", "", f"{policy['regret']:.3f}"))
        print_table("Related and unrelated questions", ("action", "taken", "regret"), rows)


def _plot(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    sizes, wordings = figure.subplots(1, 2)
    by_facts = {FACTS: results} | results["by_facts"]
    for kind in "correct", "empty", "wrong":
        sizes.semilogx(
            list(by_facts),
            [x["exact_match"][kind] for x in by_facts.values()],
            "o-",
            base=2,
            label=f"{kind} memory",
        )
    seen = {size: x["in_context"]["exact_match"] for size, x in by_facts.items() if x["in_context"]}
    sizes.plot(list(seen), list(seen.values()), "k:", label="source in context")
    sizes.set(xlabel="facts in the source", ylabel="exact match")
    sizes.legend()
    by_wording = results["by_wording"]
    wordings.barh(
        range(len(by_wording)), [x["exact_match"]["correct"] for x in by_wording.values()]
    )
    wordings.set_yticks(range(len(by_wording)), [x[:64] for x in by_wording], parse_math=False)
    wordings.set(xlabel="exact match with the correct memory", xlim=(0, 1))
    wordings.invert_yaxis()
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
