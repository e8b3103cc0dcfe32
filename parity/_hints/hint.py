"""A likely cause: its name for programs, and its description for people."""

from collections.abc import Iterable
from string import Template
from typing import NamedTuple

from parity._core.side import Side


class Hint(NamedTuple):
    """`text` calls the sides `$ours` and `$theirs`. `fix` is shown only for torch against JAX."""

    cause: str
    text: str
    fix: str = ""

    def __bool__(self) -> bool:
        return bool(self.text)


NO_HINT = Hint("", "")


def rendered(hints: Iterable[Hint], ours: Side, theirs: Side) -> Hint:
    """One hint with the first one's cause and the text of all, in which the sides have their names."""
    spelling = {"jax": "JAX", "numpy": "NumPy"}
    ours_name, theirs_name = (spelling.get(side.name, side.name) for side in (ours, theirs))
    is_port = (ours.framework, theirs.framework) == ("torch", "jax")
    hints = list(filter(None, hints))
    text = " ".join(f"{hint.text} {hint.fix * is_port}".strip() for hint in hints)
    text = Template(text).safe_substitute(ours=ours_name, theirs=theirs_name)
    return Hint(hints[0].cause, text) if hints else NO_HINT
