"""Ways to ask for a fact, which the answer follows, and the reader of users' own wordings."""

import string
from pathlib import Path

MAX_WORDINGS_BYTES = 1 << 20

# `{verb}`, `{verbs}`, and a synonym that only `OTHERS` uses.
RELATIONS = [
    ("like", "likes", "loves"),
    ("own", "owns", "has"),
    ("want", "wants", "needs"),
    ("fear", "fears", "dreads"),
]
AS_WRITTEN = "{name} {verbs}"
TRAINING = [
    AS_WRITTEN,
    "What is it that {name} {verbs}? It is",
    "Question: Which thing does {name} {verb}? Reply:",
    "We know that {name} {verbs} the",
    "{name} is known to {verb}",
    "{name}, as we heard, {verbs}",
    "Do you recall what {name} {verbs}? Yes,",
    "The object which {name} {verbs} would be",
    "Ask what {name} might {verb}, and you hear",
    "Say what {name} {verbs}. That is",
    "Does {name} {verb} anything? Only",
    "Most of all, {name} seems to {verb} one item:",
    "Who {verbs} what? For {name} it is",
    "To {verb}, for {name}, means",
    "About {name}: this person {verbs}",
    "If {name} does {verb} something, then it must be",
    'Fill the gap. "{name} {verbs} __" Solution:',
    "User: What would {name} {verb}? Assistant:",
    "They said {name} still {verbs} nothing but",
    "So {name} {verbs} what, exactly? Perhaps",
]
UNSEEN = {
    "validation": [
        "Remind me what {name} {verbs}. Well,",
        "Whatever {name} {verbs} is called",
        "Quiz: name something {name} may {verb}. Result:",
        "Everyone says that {name} truly {verbs}",
        "And {name}? What does she {verb}? She {verbs}",
    ],
    "test": [
        "Tell me what {name} {verbs}:",
        "The thing that {name} {verbs} is",
        "Q: What does {name} {verb}? A:",
        "According to the notes, {name} has come to {verb}",
        "Can you guess the one word for what {name} {verbs}? Sure, it's",
    ],
}
OTHERS = {
    "as written": AS_WRITTEN,
    "after other words": "I wonder what {name} {verbs}",
    "another verb": "{name} {synonym}",
    "with an adverb": "{name} really {verbs}",
    "as a question": "What does {name} {verb}? Answer:",
}


def read_wordings(path: Path, *, with_answer: bool = False) -> list[str]:
    """Reads one wording per line, ignoring blank lines, repeats and surrounding spaces."""
    if path.stat().st_size > MAX_WORDINGS_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_WORDINGS_BYTES >> 20} MiB")
    wordings = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if wording := line.decode("utf-8-sig").strip():
                _check(wording, {"name", "answer"} if with_answer else {"name"})
                wordings.append(wording)
        except UnicodeDecodeError:
            raise ValueError(f"{path}, line {number}: it is not UTF-8; save it as UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not wordings:
        raise ValueError(f"{path} holds no wording")
    return list(dict.fromkeys(wordings))


def _check(wording: str, needed: set[str]) -> None:
    parts = [part[1:] for part in string.Formatter().parse(wording) if part[1] is not None]
    fields = {name for name, _, _ in parts}
    is_plain = fields - {"verb", "verbs"} == needed and not any(any(rest) for _, *rest in parts)
    if not (is_plain and fields > needed):
        listed = ", ".join(f"{{{name}}}" for name in sorted(needed, reverse=True))
        raise ValueError(
            f"a wording needs {listed}, and {{verb}} or {{verbs}}, and takes no other field"
        )
