"""The tests of a trained memory. Each returns entries of the run's results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from experiments._run import progress
from experiments.recall._facts import FACTS, Facts
from experiments.recall._prose import PROSE
from experiments.recall._wordings import OTHERS
from torch_impl.hf import Example, collate_examples, evaluate_policy, evaluate_recall, score_answers

_FACT_COUNTS = (16, 32, 64, 128, 256)
_KINDS = ("correct", "empty", "wrong")

Results = dict[str, Any]


@dataclass
class Evaluation:
    """`wordings` of questions and `statements` of facts are unseen. Each takes that many `sources`."""

    model: Any
    facts: Facts
    wordings: Sequence[str]
    statements: Sequence[str]
    sources: int

    def as_written(self, sources: int) -> Results:
        return self._beside_the_context(self.facts.questions(sources), each_store=True)

    def reworded_questions(self) -> Results:
        by_wording = {
            wording: self._recall(self.facts.questions(self.sources, [wording]))
            for wording in progress(self.wordings, "unseen questions")
        }
        means = _mean_exact_match(by_wording)
        return {"reworded": means["correct"], "reworded_by_memory": means, "by_wording": by_wording}

    def reworded_sources(self) -> Results:
        by_statement = {
            statement: self._recall(self.facts.questions(self.sources, self.wordings, [statement]))
            for statement in progress(self.statements, "unseen sources")
        }
        means = _mean_exact_match(by_statement)
        return {
            "reworded_sources": means["correct"],
            "reworded_sources_by_memory": means,
            "by_source_wording": by_statement,
        }

    def longer_answers(self) -> Results:
        by_tokens = {
            words: self._recall(
                self.facts.questions(self.sources, self.wordings, self.statements, words=words)
            )
            for words in (2, 3)
        }
        return {"by_answer_tokens": by_tokens}

    @torch.no_grad()
    def unknown_names(self) -> Results:
        """How often the likeliest next token is one of the source's answers, which are about others."""
        guessed = []
        for _ in range(2 * self.sources):
            source, prompts, answers = self.facts.about_absent_names(self.wordings, self.statements)
            batch = collate_examples([Example(x, x, source) for x in prompts])
            batch = {name: x.to(self.model.device) for name, x in batch.items() if name != "labels"}
            likeliest = self.model(**batch, use_cache=False).logits.argmax(-1).tolist()
            guessed += [
                row[len(x) - 1] in answers for row, x in zip(likeliest, prompts, strict=True)
            ]
        return {"unknown_names": statistics.fmean(guessed)}

    def prose(self) -> Results:
        encode = self.facts.encode
        examples = [
            Example.answering(encode(f" {question}"), encode(f" {answer}"), encode(f" {paragraph}"))
            for paragraph, questions in PROSE.items()
            for question, answer in questions
        ]
        return {"prose": self._beside_the_context(examples)}

    def perplexity(self, text: list[int], length: int) -> Results:
        passages = self.facts.passages(text, self.sources, length, 1, self.statements)
        recall = evaluate_recall(self.model, passages, each_store=False, batch_size=4)
        nll = {
            "base": score_answers(self.model.base, passages)["nll"],
            "with_memory": recall["nll"]["correct"],
        }
        return {"perplexity": {name: math.exp(x) for name, x in nll.items()}}

    def mixed_policy(self, text: list[int]) -> Results:
        """Evaluates on equal numbers of tokens with the correct memory, a wrong one, and other text."""
        related = self.facts.questions(self.sources, self.wordings, self.statements, ending=".")
        others = self.facts.passages(text, 2 * self.sources, 16, 16 - FACTS, self.statements)
        misplaced = [
            replace(x, source_ids=others[index // FACTS].source_ids)
            for index, x in enumerate(related)
        ]
        return {"mixed_policy": evaluate_policy(self.model, [*related, *misplaced, *others])}

    def more_facts(self) -> Results:
        by_facts = {}
        for size in progress(_FACT_COUNTS, "more facts"):
            sources = max(2, min(self.sources, 16 * self.sources // size))
            by_facts[size] = self._beside_the_context(self.facts.questions(sources, size=size))
        return {"by_facts": by_facts}

    def small_changes(self) -> dict[str, Results]:
        return {
            name: self._beside_the_context(self.facts.questions(self.sources, [wording]))
            for name, wording in progress(OTHERS.items(), "other wordings")
        }

    def _recall(self, questions: list[Example], each_store: bool = False) -> Results:
        return evaluate_recall(self.model, questions, each_store=each_store) | {"in_context": None}

    def _beside_the_context(self, questions: list[Example], each_store: bool = False) -> Results:
        """Adds `in_context`: the base model with the source in the prompt, on up to 128 questions."""
        seen = [
            Example([*x.source_ids, *x.input_ids], [-100] * len(x.source_ids) + [*x.labels])
            for x in questions[: 16 * FACTS]
        ]
        fits = max(len(x.input_ids) for x in seen) <= self.model.config.max_position_embeddings
        in_context = score_answers(self.model.base, seen) if fits else None
        return self._recall(questions, each_store) | {"in_context": in_context}


def _mean_exact_match(by_wording: dict[str, Results]) -> dict[str, float]:
    return {
        kind: statistics.fmean(x["exact_match"][kind] for x in by_wording.values())
        for kind in _KINDS
    }
