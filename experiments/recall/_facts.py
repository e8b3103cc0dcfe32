"""Generated facts such as " Anna likes copper.", whose names and answers are one token each."""

from typing import Any, Literal

import numpy as np

from torch_impl.hf import Example

FACTS = 8
WORDINGS = {
    "as written": " {} likes",
    "after other words": " I wonder what {} likes",
    "another verb": " {} loves",
    "with an adverb": " {} really likes",
    "as a question": " What does {} like? Answer:",
}

Split = Literal["train", "validation", "test"]
_SHARES = {"train": slice(0, 6), "validation": slice(6, 8), "test": slice(8, 10)}  # in tenths


class Facts:
    """Names are the vocabulary's capitalised words and answers its others. No two splits share one."""

    def __init__(self, tokenizer: Any, split: Split, seed: int) -> None:
        self._tokenizer = tokenizer
        self._rng = np.random.default_rng([seed, _SHARES[split].start])
        tokens = tokenizer.batch_decode([[index] for index in range(len(tokenizer))])
        words = {
            x[1:] for x in tokens if len(x) > 4 and x[0] == " " and x[1:].isalpha() and x.isascii()
        }
        words -= {word.strip("?:") for text in WORDINGS.values() for word in text.split()}
        self.names, self.answers = (
            np.concatenate(
                np.array_split(np.random.default_rng(0).permutation(pool), 10)[_SHARES[split]]
            )
            for pool in (sorted(filter(str.istitle, words)), sorted(filter(str.islower, words)))
        )

    def training_row(self, questions: int) -> Example:
        """Several questions on one source, in turn."""
        source, facts = self._draw(FACTS)
        asked = [
            self._question(*fact, WORDINGS["as written"], source) for fact in facts[:questions]
        ]
        return Example(
            [x for one in asked for x in one.input_ids],
            [x for one in asked for x in one.labels],
            source,
        )

    def questions(
        self, sources: int, size: int = FACTS, wording: str = "as written"
    ) -> list[Example]:
        """Eight for each source of `size` facts, each in a context of its own."""
        drawn = (self._draw(size) for _ in range(sources))
        return [
            self._question(*fact, WORDINGS[wording], source)
            for source, facts in drawn
            for fact in facts[:FACTS]
        ]

    def _draw(self, size: int) -> tuple[list[int], list[tuple[str, str]]]:
        """A source, and its facts in another order."""
        names, answers = (
            self._rng.choice(pool, size, replace=False) for pool in (self.names, self.answers)
        )
        facts = list(zip(names, answers, strict=True))
        source = self._encode("".join(f" {name} likes {answer}." for name, answer in facts))
        return source, [facts[index] for index in self._rng.permutation(size)]

    def _question(self, name: str, answer: str, wording: str, source: list[int]) -> Example:
        return Example.answering(
            self._encode(wording.format(name)), self._encode(f" {answer}"), source
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
