"""The source lines at which two sides first differ, and where each weight of a port comes from."""

import linecache
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Literal

_COLUMN_WIDTH = 58


@dataclass(frozen=True, kw_only=True)
class Site:
    """The source lines on one side of an `Origin`.

    Attributes:
        side: The side's name in the report, such as "torch".
        lines: Up to 4 `(file, line number)` pairs, from the last value that agrees to the first that
            does not. They are in the model's own source if it has any.
        line: The entry of `lines` that contains `operation`.
        source: The text of each entry of `lines`.
        operation: The first operation whose result the other side does not have, such as "gelu".
        stack: The calls that lead to that operation, outermost first, and the iteration of any loop,
            counted from 0.

    Examples:
        >>> from pathlib import Path
        >>> from parity import Site
        >>> _ = Path("my_port.py").write_text("y = gelu(x)")
        >>> line = ("my_port.py", 1)
        >>> site = Site.at("jax", [line], line, "gelu", ["iteration 2 of scan"])
        >>> site.heading
        'jax: gelu, iteration 2 of scan'
        >>> site.excerpts
        [('my_port.py:1', 'y = gelu(x)', True)]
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
        """Build a site, and read its `source` from the files.

        Args:
            side: The side's name.
            lines: The `(file, line number)` pairs.
            line: The entry of `lines` that contains `operation`, or None.
            operation: The operation's name.
            stack: The calls that lead to it.

        Returns:
            The site. A line that cannot be read has the text "".
        """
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
        """The side and the operation, with the loop or module that contains it."""
        context = [
            entry for entry in self.stack if entry.startswith(("iteration ", "in the ", "visit "))
        ]
        return f"{self.side}: {', '.join([self.operation or 'no operation of its own', *context])}"

    @property
    def excerpts(self) -> list[tuple[str, str, bool]]:
        """For each line: `file name:number`, its text, and whether it contains `operation`."""
        pairs = zip(self.lines, self.source, strict=True)
        return [(f"{Path(at[0]).name}:{at[1]}", text, at == self.line) for at, text in pairs]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The source lines at which two functions or models first compute different values.

    Printing it shows the two sites side by side, with `>` before the line of each operation.

    Attributes:
        direction: The pass in which they differ, "forward" or "backward". A backward operation has
            the line of its forward operation, unless it is in a custom backward rule.
        left: The site in the first function. For models in two frameworks, it is the torch model's.
        right: The site in the other one.

    Examples:
        >>> import numpy as np
        >>> from parity import compare
        >>> first, second = lambda x: x.exp().sin() / 3, lambda x: x.exp().cos() / 3
        >>> x = np.linspace(0.1, 0.9, 6)
        >>> origin = compare(first, second, x, frameworks=("torch", "torch")).origin
        >>> origin.direction, origin.left.operation, origin.right.operation
        ('forward', 'sin', 'cos')
    """

    direction: Literal["forward", "backward"]
    left: Site
    right: Site

    def __str__(self) -> str:
        return f"The sides first differ in the {self.direction} pass:\n{side_by_side(self)}"


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """How one array of a port is made from the original's arrays. `Report.weight_map` holds these.

    Attributes:
        sources: The names of the original's arrays that it is made from.
        transposed: Whether its axes are in a different order.
        split: Whether it takes only part of a source, as a query matrix does of a fused QKV matrix.
        stacked: Whether it holds several sources, stacked or concatenated.
        summed: Whether it is a sum of sources, such as a recurrent layer's two biases.
        paired_by: How the sources were found: "name", "execution", "converter" or "order". "order"
            means that no values confirm them, so only the array's position and shape were used.
        code: A NumPy expression that builds it from the original's state dict, `state`, or "".

    Examples:
        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> from parity import compare_modules
        >>> original, port = torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> x = np.linspace(0.1, 0.9, 6).reshape(2, 3)
        >>> kernel = compare_modules(original, port, x).weight_map["kernel"]
        >>> kernel.sources, kernel.transposed, kernel.code
        (('weight',), True, "state['weight'].T")
    """

    sources: tuple[str, ...]
    transposed: bool = False
    split: bool = False
    stacked: bool = False
    summed: bool = False
    paired_by: Literal["name", "execution", "converter", "order"] = "name"
    code: str = ""


def side_by_side(origin: Origin) -> str:
    rows = zip_longest(_column(origin.left), _column(origin.right), fillvalue="")
    return "\n".join(f"  {left:{_COLUMN_WIDTH}} | {right}".rstrip() for left, right in rows)


def _column(site: Site) -> list[str]:
    rows = textwrap.wrap(site.heading, _COLUMN_WIDTH)
    for location, text, has_operation in site.excerpts:
        marked = f"{'>' if has_operation else ' '} {location}  {text}"
        rows += textwrap.wrap(marked, _COLUMN_WIDTH, subsequent_indent=6 * " ")
    return rows
