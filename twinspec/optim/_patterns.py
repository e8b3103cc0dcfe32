"""Patterns over dotted parameter names, and helpers for those names."""

import difflib
import functools
import re
import warnings
from collections.abc import Collection, Iterable

MAX_PATTERN_LENGTH = 500
MAX_WILDCARDS = 8

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_TOKEN = re.compile(r"\*\*\.|.", re.DOTALL)
_TOKENS = {"**.": r"(?:[^.]+\.)*", "*": "[^.]*", "#": r"(\d+)", "{": "(?:", "}": ")", ",": "|"}


@functools.lru_cache(maxsize=4096)
def compile_pattern(pattern: str, ignore_case: bool = False) -> re.Pattern[str]:
    """A pattern matches a run of whole segments, anywhere in a name.

    `*` is any text within a segment, `**.` any number of segments, `#` a number and `{a,b}` a
    choice. `^` ties it to the name's start, and `$` to its end. Spaces around a choice are ignored.
    """
    pattern = _without_spaces(pattern)
    body = pattern.removeprefix("^").removesuffix("$")
    if (
        len(pattern) > MAX_PATTERN_LENGTH
        or re.sub(r"\{.*?\}", "*", body).count("*") > MAX_WILDCARDS
    ):
        raise ValueError(
            f"the pattern {pattern[:40]!r}... is past the limit of {MAX_PATTERN_LENGTH} characters "
            f"and {MAX_WILDCARDS} wildcards"
        )
    if not body or re.search(r"[{},\\()\[\]|+?^$]", re.sub(r"\{[^{}]*\}", "", body)):
        raise ValueError(
            f"the pattern {pattern!r} is not valid; it is no regular expression, but dotted "
            "segments with *, **, #, {a,b}, and ^ or $ at its ends"
        )
    start = "^" if pattern.startswith("^") else "(?<![^.])"
    end = "$" if pattern.endswith("$") else "(?![^.])"
    middle = _TOKEN.sub(lambda token: _TOKENS.get(token[0], re.escape(token[0])), body)
    return re.compile(start + middle + end, re.IGNORECASE if ignore_case else 0)


def literal_of(pattern: str) -> str | None:
    """The run of whole segments that every match holds, if the pattern is no more than that."""
    body = _without_spaces(pattern).removeprefix("^").removesuffix("$")
    return None if re.search(r"[*#{]", body) else body


def warn_of_unused_choices(pattern: str, names: Collection[str], ignore_case: bool = False) -> None:
    """A choice in braces that matches nothing is likely misspelt, though the others match."""
    pattern = _without_spaces(pattern)
    for braces in re.finditer(r"\{([^{}]*)\}", pattern):
        for choice in braces[1].split(","):
            alone = f"{pattern[: braces.start()]}{{{choice}}}{pattern[braces.end() :]}"
            if not any(map(compile_pattern(alone, ignore_case).search, names)):
                message = f"in the pattern {pattern!r}, the choice {choice!r} matches no parameter"
                warnings.warn(message, stacklevel=2)


def _without_spaces(pattern: str) -> str:
    pieces = re.split(r"([{},])", pattern)
    return "".join(piece.strip() for piece in pieces)


def plain_name(name: str) -> str:
    """The name without what DDP, FSDP, `torch.compile`, checkpointing and linen put around it."""
    segments = [segment for segment in name.split(".") if segment not in _WRAPPERS]
    while len(segments) > 1 and segments[0] in ("module", "params"):
        segments.pop(0)
    return ".".join(segments)


def natural_key(text: str) -> tuple[str | int, ...]:
    """Sorts slab2 before slab10."""
    parts = re.split(r"(\d+)", text)
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def suggestion(key: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(key), sorted(set(known)), n=1, cutoff=0.4)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def prefixes(name: str) -> list[str]:
    segments = name.split(".")
    return [".".join(segments[:count]) for count in range(1, len(segments) + 1)]
