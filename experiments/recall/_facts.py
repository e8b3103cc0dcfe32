"""Generated sources of facts such as "Anna likes a plum.", and questions about them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from experiments.recall._statements import PLAIN, UNSEEN_STATEMENTS, random_statement
from experiments.recall._wordings import AS_WRITTEN, OTHERS, RELATIONS, TRAINING, UNSEEN
from torch_impl.hf import Example

FACTS = 8
_FACTS_PER_NAME = 2
# Each training source comes with questions that it answers, questions about a name that it lacks,
# and scored tokens of other text.
_QUESTIONS, _ABSENT_NAMES, _PASSAGE_TOKENS = 6, 2, 8
_COMMON_WORDS = 1500
_ANSWER_WORDS = (1, 1, 1, 2, 2, 3)  # training draws an answer's length from these

Split = Literal["train", "validation", "test"]
_SPLITS = {"train": slice(0, 6), "validation": slice(6, 8), "test": slice(8, 10)}  # in tenths


class Fact(NamedTuple):
    name: str
    relation: int
    answer: str

    def worded(self, wording: str) -> str:
        verb, verbs, synonym = RELATIONS[self.relation]
        return " " + wording.format(**self._asdict(), verb=verb, verbs=verbs, synonym=synonym)


class Facts:
    """Generates sources and questions from a tokenizer's vocabulary.

    Names are its capitalised words, and answers are made of its lowercase ones, each of which is one
    token. No two splits share a word.

    Args:
        held_out: Users' wordings. Training uses none, and their words are no names or answers.
    """

    def __init__(
        self, tokenizer: Any, split: Split, seed: int, held_out: Sequence[str] = ()
    ) -> None:
        self._tokenizer, self._held_out = tokenizer, set(held_out)
        self._rng = np.random.default_rng([seed, _SPLITS[split].start])
        tokens = tokenizer.batch_decode([[index] for index in range(len(tokenizer))])
        words = {
            x[1:] for x in tokens if len(x) > 4 and x[0] == " " and x[1:].isalpha() and x.isascii()
        }
        unseen = np.ravel([*UNSEEN.values(), *UNSEEN_STATEMENTS.values()])
        texts = [*held_out, *TRAINING, *OTHERS.values(), *unseen, *np.ravel(RELATIONS)]
        used = re.findall(r"\w+", " ".join(texts))
        # A tokenizer lists the commonest words first.
        self._common = [x[1:] for x in tokens if re.fullmatch(" [a-z]{2,}", x)][:_COMMON_WORDS]
        self.names, self.answers = (
            np.setdiff1d(np.concatenate(np.array_split(shuffled, 10)[_SPLITS[split]]), used)
            for kind in (str.istitle, str.islower)
            for shuffled in [np.random.default_rng(0).permutation(sorted(filter(kind, words)))]
        )

    def training_rows(
        self, wordings: Sequence[str], text: Sequence[int], guess: Callable[[list[int]], int]
    ) -> list[Example]:
        """Returns one source's examples: questions that it answers, some that it does not, and text.

        A question about an absent name is labelled with `guess`, the next token without a memory.
        A random word there would reward any read that flattens the prediction, and so a wrong answer.
        """
        lengths = self._rng.choice(_ANSWER_WORDS, FACTS + _FACTS_PER_NAME * _ABSENT_NAMES)
        facts = self._facts(lengths)
        stated, absent = facts[:FACTS], facts[FACTS::_FACTS_PER_NAME]
        source = self._source(stated, [self._training_statement() for _ in stated])
        rows = []
        for fact in [*self._shuffled(stated)[:_QUESTIONS], *absent]:
            is_plain = self._rng.random() < 0.1 and AS_WRITTEN in wordings
            wording = AS_WRITTEN if is_plain else self._with_distractors(self._rng.choice(wordings))
            if fact in absent:
                question = self.encode(fact.worded(wording))
                rows.append(Example.answering(question, [guess(question)], source))
            else:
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
        self,
        sources: int,
        wordings: Sequence[str] = (AS_WRITTEN,),
        statements: Sequence[str] = (PLAIN,),
        *,
        size: int = FACTS,
        words: int = 1,
        ending: str = "",
    ) -> list[Example]:
        """Returns eight questions, each a separate example, for each source of `size` facts.

        Each question and each stated fact draws its wording. Each answer has that many `words`.
        """
        examples = []
        for _ in range(sources):
            facts = self._facts([words] * size)
            source = self._source(facts, self._rng.choice(statements, size).tolist())
            examples += [
                self._question(fact, self._rng.choice(wordings), source, ending)
                for fact in self._shuffled(facts)[:FACTS]
            ]
        return examples

    def about_absent_names(
        self, wordings: Sequence[str], statements: Sequence[str]
    ) -> tuple[list[int], list[list[int]], set[int]]:
        """Returns a source, eight questions about names that it lacks, and its answers' tokens."""
        facts = self._facts([1] * (FACTS + _FACTS_PER_NAME * FACTS))
        stated, absent = facts[:FACTS], facts[FACTS::_FACTS_PER_NAME]
        return (
            self._source(stated, self._rng.choice(statements, FACTS).tolist()),
            [self.encode(fact.worded(self._rng.choice(wordings))) for fact in absent],
            {token for fact in stated for token in self.encode(f" {fact.answer}")},
        )

    def passages(
        self, text: Sequence[int], count: int, length: int, context: int, statements: Sequence[str]
    ) -> list[Example]:
        """Returns passages of `text` with unrelated sources. All but `context` tokens are labels."""
        starts = np.linspace(0, len(text) - length, count).astype(int)
        return [
            Example.answering(
                text[at : at + context],
                text[at + context : at + length],
                self.questions(1, statements=statements)[0].source_ids,
            )
            for at in starts
        ]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _facts(self, lengths: Any) -> list[Fact]:
        """Returns a fact for each answer's length in words. Two in a row share their name."""
        names = self._rng.choice(self.names, -(-len(lengths) // _FACTS_PER_NAME), replace=False)
        pairs = [
            (name, relation)
            for name in names
            for relation in self._rng.choice(len(RELATIONS), _FACTS_PER_NAME, replace=False)
        ]
        words = self._rng.choice(self.answers, sum(lengths), replace=False)
        answers = np.split(words, np.cumsum(lengths)[:-1])
        return [Fact(*pair, " ".join(x)) for pair, x in zip(pairs, answers, strict=False)]

    def _source(self, facts: list[Fact], statements: Sequence[str]) -> list[int]:
        sentences = map(Fact.worded, self._shuffled(facts), statements)
        return self.encode("".join(x + "." * x[-1].isalnum() for x in sentences))

    def _shuffled(self, facts: list[Fact]) -> list[Fact]:
        return [facts[at] for at in self._rng.permutation(len(facts))]

    def _training_statement(self) -> str:
        while True:
            wording = random_statement(self._rng, self._filler)
            if self._held_out.isdisjoint((wording, wording[:-1])):
                return wording

    def _filler(self) -> str:
        """Returns one to three words, each as often a common one as one that could be an answer."""
        pools = (self._common, self.answers)
        chosen = [pools[at] for at in self._rng.integers(2, size=self._rng.choice([1, 1, 2, 3]))]
        return " ".join(pool[self._rng.integers(len(pool))] for pool in chosen)

    def _with_distractors(self, wording: str) -> str:
        """Inserts random words, so that the keys do not overfit the training wordings."""
        words = wording.split()
        for _ in range(self._rng.integers(3)):
            distractor = self._filler().split()[0]
            if self._rng.random() < 0.35:
                distractor = distractor.title() + self._rng.choice(["", ",", ":"])
            # The end is likelier than any other place, since a key may rest on the last token.
            words.insert(self._rng.integers(len(words) + 3), distractor)
        return " ".join(words)

    def _question(self, fact: Fact, wording: str, source: list[int], ending: str = "") -> Example:
        return Example.answering(
            self.encode(fact.worded(wording)), self.encode(f" {fact.answer}{ending}"), source
        )
