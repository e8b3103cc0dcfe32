"""Generated facts such as " Anna likes copper.", whose names and answers are one token each."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from experiments.recall._wordings import AS_WRITTEN, OTHERS, RELATIONS, TRAINING, UNSEEN
from torch_impl.hf import Example

FACTS = 8
_FACTS_OF_A_NAME = 2
_ASKED, _PASSAGE = 6, 8  # for each training source: questions, and scored tokens of other text

Split = Literal["train", "validation", "test"]
_SHARES = {"train": slice(0, 6), "validation": slice(6, 8), "test": slice(8, 10)}  # in tenths


class Fact(NamedTuple):
    name: str
    relation: int
    answer: str


class Facts:
    """Names are the vocabulary's capitalised words and answers its others. No two splits share one.

    Args:
        wordings: More whose words must not be drawn as names or answers.
    """

    def __init__(
        self, tokenizer: Any, split: Split, seed: int, wordings: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._rng = np.random.default_rng([seed, _SHARES[split].start])
        tokens = tokenizer.batch_decode([[index] for index in range(len(tokenizer))])
        words = {
            x[1:] for x in tokens if len(x) > 4 and x[0] == " " and x[1:].isalpha() and x.isascii()
        }
        texts = [*wordings, *TRAINING, *OTHERS.values(), *np.ravel([*UNSEEN.values()])]
        used = re.findall(r"\w+", " ".join([*texts, *np.ravel(RELATIONS)]))
        self.names, self.answers = (
            np.setdiff1d(np.concatenate(np.array_split(shuffled, 10)[_SHARES[split]]), used)
            for kind in (str.istitle, str.islower)
            for shuffled in [np.random.default_rng(0).permutation(sorted(filter(kind, words)))]
        )

    def training_rows(self, wordings: Sequence[str], text: Sequence[int]) -> list[Example]:
        """On one source: questions that it answers, one that it does not, and a passage of `text`."""
        source, facts = self._draw(FACTS)
        rows = []
        for fact in [*facts[:_ASKED], self._draw(1)[1][0]]:
            is_plain = self._rng.random() < 0.1 and AS_WRITTEN in wordings
            wording = AS_WRITTEN if is_plain else self._cluttered(self._rng.choice(wordings))
            ending = "." if self._rng.random() < 0.25 else ""
            rows.append(self._question(fact, wording, source, ending))
        # Often from a text's very start, where the keys have least to go on.
        given = max(1, int(self._rng.integers(-_PASSAGE, 2 * _PASSAGE)))
        at = int(self._rng.integers(given, len(text) - _PASSAGE))
        return [*rows, Example.answering(text[at - given : at], text[at : at + _PASSAGE], source)]

    def questions(
        self, sources: int, size: int = FACTS, wording: str = AS_WRITTEN, ending: str = ""
    ) -> list[Example]:
        """Eight for each source of `size` facts, each in a context of its own."""
        drawn = (self._draw(size) for _ in range(sources))
        return [
            self._question(fact, wording, source, ending)
            for source, facts in drawn
            for fact in facts[:FACTS]
        ]

    def passages(self, text: Sequence[int], count: int, length: int, given: int) -> list[Example]:
        """Spread over `text`, each with a source that has nothing to do with it. All but the first
        `given` tokens are answers."""
        starts = np.linspace(0, len(text) - length, count).astype(int)
        return [
            Example.answering(
                text[at : at + given], text[at + given : at + length], self._draw(FACTS)[0]
            )
            for at in starts
        ]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _draw(self, size: int) -> tuple[list[int], list[Fact]]:
        """A source in which each name has two relations, and its facts in another order."""
        names = self._rng.choice(self.names, -(-size // _FACTS_OF_A_NAME), replace=False)
        pairs = [
            (name, relation)
            for name in names
            for relation in self._rng.choice(len(RELATIONS), _FACTS_OF_A_NAME, replace=False)
        ]
        answers = self._rng.choice(self.answers, size, replace=False)
        facts = [
            Fact(pairs[at][0], pairs[at][1], answers[at]) for at in self._rng.permutation(size)
        ]
        source = "".join(f" {x.name} {RELATIONS[x.relation][1]} {x.answer}." for x in facts)
        return self.encode(source), [facts[at] for at in self._rng.permutation(size)]

    def _cluttered(self, wording: str) -> str:
        """With up to two stray words, so that the keys do not lean on the training wordings' own."""
        words = wording.split()
        for _ in range(self._rng.integers(3)):
            stray = self._rng.choice(self.names if self._rng.random() < 0.25 else self.answers)
            words.insert(self._rng.integers(len(words) + 1), stray)
        return " ".join(words)

    def _question(self, fact: Fact, wording: str, source: list[int], ending: str = "") -> Example:
        verb, verbs, synonym = RELATIONS[fact.relation]
        text = wording.format(name=fact.name, verb=verb, verbs=verbs, synonym=synonym)
        return Example.answering(
            self.encode(f" {text}"), self.encode(f" {fact.answer}{ending}"), source
        )
