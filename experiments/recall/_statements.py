"""Ways for a source to state a fact. Training composes its own; the held-out ones are written out."""

import re
from collections.abc import Callable

import numpy as np

PLAIN = "{name} {verbs} {answer}."
UNSEEN_STATEMENTS = {
    "validation": [
        "{name}, a baker from the coast, {verbs} a {answer}.",
        "Since the spring, {name} has openly come to {verb} {answer}, which surprised us.",
        "Her diary shows that {name} {verbs} the {answer} more than ever.",
        "Here is something {name} {verbs}: {answer}.",
        "Oddly enough, young {name} secretly {verbs} this {answer} too!",
    ],
    "test": [
        "{name} {verbs} a {answer}, according to the letter.",
        "{name}, my friend, {verbs} {answer}.",
        "It turns out that {name} quietly {verbs} that {answer} nowadays.",
        "The only thing that {name} {verbs} at the moment is {answer}.",
        "On Sundays, old {name} can be said to {verb} some {answer}; ask anybody.",
    ],
}

# Each * stands for one to three random words, so that the memory cannot learn the wordings by heart.
_OPENINGS = (
    "I hear that|It seems|These days,|As far as we know,|Of course|People say|Note that|Fact:|But|"
    "Our neighbour|The famous|Believe it or not,|Doctor|In the *,|For a *,|After *,|When *,|The *|"
    "Our * said that|We * that|This * and|While *,|If *, then|A *:|There is no * that|*,|*:|*"
)
_ASIDES = (
    ", our teacher,|, who lives here,|, as usual,|, however,| of course| herself| from next door|"
    ", a *,|, the *,|, our *,|, who *,|, *,| (*)|, the * of a *,|, an * in our *,|, with *,| of the *"
)
_ADVERBS = "also|often|always|clearly|now|just|still|certainly|rather|deeply|plainly|*|*|*"
_VERB_PHRASES = (
    "does|tends to|used to|will|is thought to|has begun to|must|is * to|has * to|could *"
)
_CLEFTS = (
    "What|All|One item|The stuff which|The object that|One *|The * that|This is the *|A * which"
)
_LINKS = " is| is| was| is simply| would be| most is| today is|:| -| happens to be| in the * is| for * was"
_ARTICLES = "a|a|an|the|the|his|her|their|one|any|those|these|every|lots of|only|mainly the"
_ENDINGS = (
    " very much.| a lot.|, I think.| as well.|, or so they say.| every day.| again.|!|;|"
    " with *.|, unlike the *.| near a *.|, *.|, and *.|; *.| in *.| when *.|, as *!"
)


def random_statement(rng: np.random.Generator, filler: Callable[[], str]) -> str:
    """Composes a wording from the phrases above. `filler` returns the words for one `*`."""

    def maybe(choices: str, chance: float) -> str:
        return str(rng.choice(choices.split("|"))) if rng.random() < chance else ""

    opening, subject = maybe(_OPENINGS, 0.5), "{name}" + maybe(_ASIDES, 0.35)
    verb = f"{phrase} {{verb}}" if (phrase := maybe(_VERB_PHRASES, 0.25)) else "{verbs}"
    predicate = f"{maybe(_ADVERBS, 0.3)} {verb}"
    if cleft := maybe(_CLEFTS, 0.2):
        opening, predicate = cleft, predicate + maybe(_LINKS, 1)
    answer = f"{maybe(_ARTICLES, 0.45)} {{answer}}{maybe(_ENDINGS, 0.4) or '.'}"
    sentence = " ".join(f"{opening} {subject} {predicate} {answer}".split())
    sentence = re.sub(r"\*", lambda _: filler(), sentence)
    return sentence[0].upper() + sentence[1:]
