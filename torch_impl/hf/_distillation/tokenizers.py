"""Checks that a teacher and a student mean the same token by each id."""

import re
from typing import Any

from transformers import AutoTokenizer

# Such as <|im_start|> or [control_8]. A base model and its instruct version differ in these.
_MARKER = re.compile(r"[<\[].+[>\]]")
_MAX_PADDING = 1024  # how far two heads for one tokenizer may differ in size

Vocabulary = dict[int, str]


def find_vocabulary(tokenizer: Any, name: str) -> Vocabulary:
    """The ordinary tokens of `tokenizer`, or else of the one that is saved under `name`, or none."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if not hasattr(tokenizer, "get_vocab"):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
        except Exception:  # there is none, or it needs a package that is not installed
            return {}
    added, tokens = tokenizer.get_added_vocab(), tokenizer.get_vocab()
    return {i: text for text, i in tokens.items() if not (text in added or _MARKER.fullmatch(text))}


def check_same_tokens(teacher: Vocabulary, student: Vocabulary, sizes: tuple[int, int]) -> None:
    """`sizes` are those of the teacher's head and of the student's."""
    shared = sorted(teacher.keys() & student.keys())
    if (index := next((i for i in shared if teacher[i] != student[i]), None)) is not None:
        raise ValueError(
            f"the id {index} is {teacher[index]!r} for the teacher and {student[index]!r} for the "
            "student; the two must share a tokenizer"
        )
    if not shared and abs(sizes[0] - sizes[1]) > _MAX_PADDING:
        raise ValueError(
            f"the teacher's vocabulary has {sizes[0]} tokens and the student's {sizes[1]}. If they "
            "share a tokenizer all the same, pass it as processing_class and as teacher_tokenizer"
        )
