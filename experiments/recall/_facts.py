"""Generated facts such as " Anna likes copper.", whose names and answers are one token each."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from experiments.recall._wordings import AS_WRITTEN, OTHERS, RELATIONS, TRAINING, UNSEEN
from torch_impl.hf import Example

FACTS = 8
_FACTS_PER_NAME = 2
# Each training source comes with this many questions, and this many scored tokens of other text.
_QUESTIONS, _PASSAGE_TOKENS = 6, 8

Split = Literal["train", "validation", "test"]
_SPLITS = {"train": slice(0, 6), "validation": slice(6, 8), "test": slice(8, 10)}  # in tenths


class Fact(NamedTuple):
    name: str
    relation: int
    answer: str


class Facts:
    """Generates sources and questions from a tokenizer's vocabulary.

    Names are its capitalised words, and answers its lowercase ones. No two splits share a word.

    Args:
        wordings: Further wordings whose words must not be drawn as names or answers.
    """

    def __init__(
        self, tokenizer: Any, split: Split, seed: int, wordings: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._rng = np.random.default_rng([seed, _SPLITS[split].start])
        tokens = tokenizer.batch_decode([[index] for index in range(len(tokenizer))])
        words = {
            x[1:] for x in tokens if len(x) > 4 and x[0] == " " and x[1:].isalpha() and x.isascii()
        }
        texts = [*wordings, *TRAINING, *OTHERS.values(), *np.ravel([*UNSEEN.values()])]
        used = re.findall(r"\w+", " ".join([*texts, *np.ravel(RELATIONS)]))
        self.names, self.answers = (
            np.setdiff1d(np.concatenate(np.array_split(shuffled, 10)[_SPLITS[split]]), used)
            for kind in (str.istitle, str.islower)
            for shuffled in [np.random.default_rng(0).permutation(sorted(filter(kind, words)))]
        )

    def training_rows(self, wordings: Sequence[str], text: Sequence[int]) -> list[Example]:
        """Returns one source's examples: questions that it answers, one that it does not, and text."""
        source, facts = self._sample(FACTS)
        rows = []
        for fact in [*facts[:_QUESTIONS], self._sample(1)[1][0]]:
            is_plain = self._rng.random() < 0.1 and AS_WRITTEN in wordings
            wording = AS_WRITTEN if is_plain else self._with_distractors(self._rng.choice(wordings))
            ending = "." if self._rng.random() < 0.25 else ""
            rows.append(self._question(fact, wording, source, ending))
        # The context is often one token, where the keys have the least information.
        context = max(1, int(self._rng.integers(-_PASSAGE_TOKENS, 2 * _PASSAGE_TOKENS)))
        at = int(self._rng.integers(context, len(text) - _PASSAGE_TOKENS))
        return [
            *rows,
            Example.answering(text[at - context : at], text[at : at + _PASSAGE_TOKENS], source),
        ]

    def questions(
        self, sources: int, size: int = FACTS, wording: str = AS_WRITTEN, ending: str = ""
    ) -> list[Example]:
        """Returns eight questions, each a separate example, for each source of `size` facts."""
        sampled = (self._sample(size) for _ in range(sources))
        return [
            self._question(fact, wording, source, ending)
            for source, facts in sampled
            for fact in facts[:FACTS]
        ]

    def passages(self, text: Sequence[int], count: int, length: int, context: int) -> list[Example]:
        """Returns passages of `text` with unrelated sources. All but `context` tokens are labels."""
        starts = np.linspace(0, len(text) - length, count).astype(int)
        return [
            Example.answering(
                text[at : at + context], text[at + context : at + length], self._sample(FACTS)[0]
            )
            for at in starts
        ]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _sample(self, size: int) -> tuple[list[int], list[Fact]]:
        """Returns a source in which each name has two relations, and its facts in another order."""
        names = self._rng.choice(self.names, -(-size // _FACTS_PER_NAME), replace=False)
        pairs = [
            (name, relation)
            for name in names
            for relation in self._rng.choice(len(RELATIONS), _FACTS_PER_NAME, replace=False)
        ]
        answers = self._rng.choice(self.answers, size, replace=False)
        facts = [
            Fact(pairs[at][0], pairs[at][1], answers[at]) for at in self._rng.permutation(size)
        ]
        source = "".join(f" {x.name} {RELATIONS[x.relation][1]} {x.answer}." for x in facts)
        return self.encode(source), [facts[at] for at in self._rng.permutation(size)]

    def _with_distractors(self, wording: str) -> str:
        """Inserts up to two random words, so that the keys do not overfit the training wordings."""
        words = wording.split()
        for _ in range(self._rng.integers(3)):
            distractor = self._rng.choice(self.names if self._rng.random() < 0.25 else self.answers)
            words.insert(self._rng.integers(len(words) + 1), distractor)
        return " ".join(words)

    def _question(self, fact: Fact, wording: str, source: list[int], ending: str = "") -> Example:
        verb, verbs, synonym = RELATIONS[fact.relation]
        text = wording.format(name=fact.name, verb=verb, verbs=verbs, synonym=synonym)
        return Example.answering(
            self.encode(f" {text}"), self.encode(f" {fact.answer}{ending}"), source
        )
