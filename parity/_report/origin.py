"""Where in their source two sides part, and where each weight of a port comes from."""

import linecache
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Literal

_COLUMN = 58


@dataclass(frozen=True, kw_only=True)
class Site:
    """One side's part of an origin.

    Attributes:
        side: Its name in the report.
        lines: Up to 4 pairs of a file and a line, from the last value that agrees to the first
            that does not. They are in the model's own source if it has any.
        line: The one among them that has `operation`.
        source: The text of those lines.
        operation: The first whose result the other side lacks, such as "gelu".
        stack: The calls that lead to it, outermost first, and the iteration of any loop, from 0.
    """

    side: str
    lines: tuple[tuple[str, int], ...] = ()
    line: tuple[str, int] | None = None
    source: tuple[str, ...] = ()
    operation: str = ""
    stack: tuple[str, ...] = ()

    @classmethod
    def at(
        cls,
        side: str,
        lines: Sequence[tuple[str, int]],
        line: tuple[str, int] | None,
        operation: str,
        stack: Sequence[str],
    ) -> "Site":
        source = tuple(linecache.getline(*one).strip() for one in lines)
        return cls(
            side=side,
            lines=tuple(lines),
            line=line,
            source=source,
            operation=operation,
            stack=tuple(stack),
        )

    @property
    def heading(self) -> str:
        """The side and the operation, with the loop or module that it is in."""
        context = [
            entry for entry in self.stack if entry.startswith(("iteration ", "in the ", "visit "))
        ]
        return f"{self.side}: {', '.join([self.operation or 'no operation of its own', *context])}"

    @property
    def excerpts(self) -> list[tuple[str, str, bool]]:
        """Each line's short place, its text, and whether it has `operation`."""
        pairs = zip(self.lines, self.source, strict=True)
        return [(f"{Path(at[0]).name}:{at[1]}", text, at == self.line) for at, text in pairs]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The first place at which two sides work out other values. Printing it shows both side by side.

    Attributes:
        direction: The pass in which they do. A backward operation has the line of its forward one.
        left: The first function's site; for models in two frameworks, torch's.
        right: The other's.
    """

    direction: Literal["forward", "backward"]
    left: Site
    right: Site

    def __str__(self) -> str:
        rows = zip_longest(_column(self.left), _column(self.right), fillvalue="")
        lines = [f"  {left:{_COLUMN}} | {right}".rstrip() for left, right in rows]
        return "\n".join([f"They part in the {self.direction} pass:", *lines])


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """Where one array of a port comes from.

    Attributes:
        sources: The names of the original's arrays that it is made of.
        transposed: Their axes are in another order.
        split: It takes only a part of one.
        stacked: It holds several, stacked or side by side.
        summed: It is a sum, as of a recurrent layer's two biases.
        paired_by: "order" means that a fault before it left only order and shape to go by.
        code: NumPy code that makes it from the original's state dict, `state`; or "".
    """

    sources: tuple[str, ...]
    transposed: bool = False
    split: bool = False
    stacked: bool = False
    summed: bool = False
    paired_by: Literal["name", "execution", "order"] = "name"
    code: str = ""


def _column(site: Site) -> list[str]:
    rows = textwrap.wrap(site.heading, _COLUMN)
    for place, text, is_first in site.excerpts:
        marked = f"{'>' if is_first else ' '} {place}  {text}"
        rows += textwrap.wrap(marked, _COLUMN, subsequent_indent=6 * " ")
    return rows
