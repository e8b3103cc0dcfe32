"""The entries of a report."""

import math
import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "output", "gradient", "structure", "exception", "nondeterministic", "precision", "nan"
]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong or, for the kind "nan", worth knowing.

    Attributes:
        where: The output, or the input whose gradient it is.
        message: What was seen.
        error: The absolute difference at the worst element; infinite where none can be taken.
        tolerance: The most that rounding explains at that element.
        index: That element.
        hint: The likely cause and its fix, where there is evidence for one; else empty.
    """

    kind: Kind
    where: str
    message: str
    error: float = math.inf
    tolerance: float = 0.0
    index: tuple[int, ...] | None = None
    hint: str = ""

    def __str__(self) -> str:
        path = self.where if self.where.startswith(self.kind) else f"{self.kind} at {self.where}"
        text = f"{path}: {self.message}"
        if 0 < self.error < math.inf:
            text += f" (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        return text


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The element of one tensor that came nearest to its tolerance, or went furthest past it."""

    kind: Kind
    where: str
    error: float
    tolerance: float

    @property
    def excess(self) -> float:
        """The error in tolerances. Above 1 is a mismatch."""
        if self.error == 0:
            return 0.0
        return self.error / self.tolerance if self.tolerance else math.inf


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def at_element(index: tuple[int, ...]) -> str:
    """The opening of a finding's message. A scalar needs none."""
    return f"at {list(index)}, " if index else ""
