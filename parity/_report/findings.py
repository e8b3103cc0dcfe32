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
    """One failure that a check found, or a NaN that both sides share.

    Attributes:
        kind: What went wrong. "output" and "gradient" are values that differ. "structure" is a
            difference in shapes, pytrees or weights. "exception" is a side that raised, and
            "nondeterministic" one that gave two results for the same inputs. "precision" is a side
            that is far less accurate than the other. "nan" is a NaN on both sides, and is the only
            kind that does not fail a check.
        where: The name of the output, or of the input whose gradient it is. For an exception it is
            the side's name, and for two optimizers the step.
        message: What was observed.
        error: The absolute difference at the worst element. It is infinite if there is no finite
            difference, as when the shapes do not match.
        tolerance: The largest difference that rounding explains at that element.
        index: The index of that element, if there is one.
        hint: The likely cause and its fix, or "" if there is no evidence for one.
        cause: A name for that cause which a program can test, such as "gelu" or "epsilon", or "".
            The manual lists the names.

    Examples:
        >>> import numpy as np, torch
        >>> from parity import compare
        >>> x = np.array([1.0, 2.0, -3.0])
        >>> (finding,) = compare(torch.relu, np.abs, x, frameworks=("torch", "numpy")).findings
        >>> finding.kind, finding.where, finding.index, finding.error
        ('output', 'output', (2,), 3.0)
        >>> finding.message
        'at [2], torch gives 0, numpy gives 3'
    """

    kind: Kind
    where: str
    message: str
    error: float = math.inf
    tolerance: float = 0.0
    index: tuple[int, ...] | None = None
    hint: str = ""
    cause: str = ""

    def __str__(self) -> str:
        path = self.where if self.where.startswith(self.kind) else f"{self.kind} at {self.where}"
        text = f"{path}: {self.message}"
        if 0 < self.error < math.inf:
            text += f" (error {self.error:.1e}, tolerance {self.tolerance:.1e})"
        return printable(text).replace("\n", "\n    ")  # so that no line passes for a verdict


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The error and the tolerance at the worst element of one tensor, whether it passed or not.

    If every element passes, the worst is the one nearest to its tolerance. Otherwise it is the
    failing element with the largest error.

    Attributes:
        kind: "output" or "gradient".
        where: The name of the tensor, layer or step.
        error: The absolute difference between the two sides at that element.
        tolerance: The largest difference that is allowed there.

    Examples:
        >>> from parity import Measurement
        >>> Measurement(kind="output", where="output", error=0.5, tolerance=2.0).excess
        0.25
    """

    kind: Kind
    where: str
    error: float
    tolerance: float

    @property
    def excess(self) -> float:
        """The error divided by the tolerance. A value above 1 is a mismatch."""
        if self.error == 0:
            return 0.0
        return self.error / self.tolerance if self.tolerance else math.inf


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape line breaks too, so that a name cannot pass for a row of its own."""
    return re.sub("[\t\n\u2028\u2029]", lambda found: ascii(found[0])[1:-1], printable(text))


def at_element(index: tuple[int, ...]) -> str:
    """The start of a finding's message, which gives the index. It is empty for a scalar."""
    return f"at {list(index)}, " if index else ""
