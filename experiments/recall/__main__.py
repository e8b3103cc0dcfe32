"""Trains the memory alone, and tests it on names and answers that it never trained on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments._trainer import print_recall, train
from experiments.recall._facts import FACTS, WORDINGS, Facts
from torch_impl.hf import Example, MemoryCallback, attach_memory, evaluate_recall, score_answers

_SIZES = (16, 32, 64, 128, 256)
_ROWS, _QUESTIONS_IN_A_ROW = 8, 4


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Give a frozen language model a memory, and ask it about facts that it no longer sees."""

    out: Path = Path("runs/recall")
    """Folder for the results."""
    model: str = "distilbert/distilgpt2"
    stores: tuple[str, ...] = ("neural", "slots", "adapter")
    steps: int = 60
    lr: float = 0.003
    sources: int = 64
    """How many are tested, with 8 questions each. The sweeps take a quarter as many."""
    split: Literal["validation", "test"] = "test"
    """Whose names and answers to ask about. Choose settings on validation."""
    sweeps: bool = True
    """Also try more facts, and other wordings."""
    seed: int = 0
    quick: bool = False
    """A few steps and sources, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "lr")
        if self.sources < 2:
            raise ValueError(f"--sources is {self.sources}; a wrong memory needs 2 or more")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 8), sources=2, sweeps=False)
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    base = AutoModelForCausalLM.from_pretrained(settings.model, dtype="float32")
    base.requires_grad_(False)
    model = attach_memory(base, settings.stores, seed=settings.seed)
    folder = RunFolder(settings.out, settings)
    facts = Facts(tokenizer, "train", settings.seed)
    rows = [facts.training_row(_QUESTIONS_IN_A_ROW) for _ in range(settings.steps * _ROWS)]
    train(
        model,
        rows,
        folder,
        MemoryCallback(),
        max_steps=settings.steps,
        per_device_train_batch_size=_ROWS,
        learning_rate=settings.lr,
        seed=settings.seed,
        save_strategy="no",
    )
    held_out = Facts(tokenizer, settings.split, settings.seed)
    results = _measure(model, held_out.questions(settings.sources), each_store=True)
    print_recall(results)
    results |= {"by_facts": {}, "by_wording": {}}
    if settings.sweeps:
        sources = max(2, settings.sources // 4)
        for size in progress(_SIZES, "more facts"):
            results["by_facts"][size] = _measure(
                model, held_out.questions(max(2, min(sources, 32 * sources // size)), size)
            )
        for wording in progress(WORDINGS, "other wordings"):
            results["by_wording"][wording] = _measure(
                model, held_out.questions(sources, wording=wording)
            )
    _print_sweeps(
        {f"{FACTS} facts": results}
        | {f"{n} facts": x for n, x in results["by_facts"].items()}
        | results["by_wording"]
    )
    folder.finish(results, _draw(results))


def _measure(model: Any, questions: list[Example], each_store: bool = False) -> dict[str, Any]:
    """`in_context` is the pretrained model with the source before each question, where that fits."""
    found = evaluate_recall(model, questions, each_store=each_store)
    seen = [
        Example.answering([*x.source_ids, *x.input_ids[:-1]], x.input_ids[-1:]) for x in questions
    ]
    fits = max(len(x.input_ids) for x in seen) <= model.config.max_position_embeddings
    return found | {"in_context": score_answers(model.base, seen) if fits else None}


def _print_sweeps(found: dict[str, Any]) -> None:
    rows = []
    for name, x in found.items():
        seen = [
            f"{x['in_context'][m]:.3f}" if x["in_context"] else "too long"
            for m in ("exact_match", "nll")
        ]
        rows.append(
            (name, f"{x['exact_match']['correct']:.3f}", f"{x['nll']['correct']:.3f}", *seen)
        )
    print_table(
        "Beside the source in context", ("", "memory: exact", "NLL", "context: exact", "NLL"), rows
    )


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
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
    by_wording = results["by_wording"] or {"as written": results}
    wordings.barh(list(by_wording), [x["exact_match"]["correct"] for x in by_wording.values()])
    wordings.set(xlabel="exact match with the correct memory", xlim=(0, 1))
    wordings.invert_yaxis()
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
