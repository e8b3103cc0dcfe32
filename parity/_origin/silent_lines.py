"""Finds lines that may hold a fault although they run no operation, from the text of the source.

They compute in Python, as a scale often is, or pass on a value that they should have changed.
"""

import linecache
import re
from collections.abc import Collection, Iterator, Sequence

from parity._core.program import Frame

Line = tuple[str, int]

_MAX_LINES_UP = 12  # in which a name's assignment is looked for
_ASSIGNMENT = re.compile(r"\s*([\w, .]+) [-+*/]?= (.*)")
_FORMULA = re.compile(r"[^{}]* (\*\*?|//?|[-+%]) [^{}]*[^(]")


def is_assignment(line: Line) -> bool:
    return bool(_ASSIGNMENT.match(linecache.getline(*line)))


def silent_definitions(stack: Sequence[Frame], running: Collection[Line]) -> Iterator[Line]:
    """Yield those that set a name which a line of the stack uses, from the innermost call outwards."""
    for frame in reversed(stack):
        names = set(re.findall(r"\w+", linecache.getline(*frame[:2]).rpartition(" = ")[2]))
        for number in range(frame.line - 1, frame.line - _MAX_LINES_UP, -1):
            text = linecache.getline(frame.file, number)
            if text.lstrip().startswith("def "):
                break
            if (match := _ASSIGNMENT.match(text)) and (targets := names & {*match[1].split(", ")}):
                names -= targets
                is_suspect = match[2] in targets or _FORMULA.fullmatch(match[2])
                if is_suspect and (frame.file, number) not in running:
                    yield frame.file, number
