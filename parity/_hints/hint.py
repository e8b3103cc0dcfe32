"""A hint, with placeholders for the names of the two sides."""

from string import Template
from typing import NamedTuple

from parity._core.side import Side


class Hint(NamedTuple):
    """`cause` calls the sides `$ours` and `$theirs`. `fix` is shown only for torch against JAX."""

    cause: str
    fix: str = ""

    def render(self, ours: Side, theirs: Side) -> str:
        names = {"jax": "JAX", "numpy": "NumPy"}
        cause = Template(self.cause).safe_substitute(
            ours=names.get(ours.name, ours.name), theirs=names.get(theirs.name, theirs.name)
        )
        is_port = (ours.framework, theirs.framework) == ("torch", "jax")
        return f"{cause} {self.fix}".strip() if is_port else cause


NO_HINT = Hint("")
