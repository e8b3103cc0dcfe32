"""The differences that the user tells a check to allow."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity._core.arrays import FLOAT64, Array, Precision, is_array, precision_named, to_numpy
from twinspec.checks import check_number

_PRECISIONS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Accept:
    """Differences that a check should allow. The report's notes list each one that is set.

    Attributes:
        rtol: A relative difference to allow, such as an iterative solver's tolerance. It must be
            less than 1. An element that is small for its tensor may differ by as much as a typical
            element may.
        precision: A lower precision to allow: "float32", "float16", "bfloat16", "float8_e4m3fn" or
            "float8_e5m2". A side may then be only that accurate, or call a kernel that cannot run in
            float64. Whatever can run in float64 is still compared in float64.
        ignore: The outputs and gradients to leave out, by their names in a report, such as
            "output[1]", "x" or "head.weight". A name also covers everything nested under it. A check
            raises `ValueError` for a name that matches nothing.
        only_at: A mask that is true where the outputs are to be compared, as at real tokens. Its axes
            stand for an output's first axes of the same sizes, and one of size 1 for any. An output
            without such axes is compared whole. No gradient flows back from the other elements.

    Examples:
        >>> import numpy as np
        >>> from parity import Accept, compare
        >>> pair = np.exp, lambda x: np.exp(x) * 1.00001
        >>> x, frameworks = np.linspace(0.1, 0.9, 6), ("numpy", "numpy")
        >>> compare(*pair, x, frameworks=frameworks).verdict
        'differ'
        >>> compare(*pair, x, frameworks=frameworks, accept=Accept(rtol=1e-4)).verdict
        'agree'
        >>> Accept(rtol=1e-4, ignore=["output[1]"]).notes()
        ['Accepted: a relative difference of 0.0001.', 'Accepted without comparing: output[1].']
    """

    rtol: float | None = None
    precision: str | None = None
    ignore: Sequence[str] = ()
    only_at: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.rtol is not None:
            check_number("rtol", self.rtol)
            if self.rtol >= 1:
                raise ValueError(
                    f"rtol is {self.rtol}, which would accept anything; keep it under 1"
                )
        if self.precision is not None and not (
            isinstance(self.precision, str) and self.precision in _PRECISIONS
        ):
            raise ValueError(f"precision is {self.precision!r}; choose from {_PRECISIONS}")
        names = (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore)
        if not all(isinstance(name, str) and name for name in names):
            raise TypeError(f"ignore is {self.ignore!r}; pass names, such as ['output[1]', 'x']")
        object.__setattr__(self, "ignore", names)
        if self.only_at is not None:
            mask = to_numpy(self.only_at) if is_array(self.only_at) else np.asarray(self.only_at)
            if not (mask.ndim and np.isin(mask, (0, 1)).all() and mask.any()):
                raise ValueError("only_at must be an array of 0 and 1, with at least one 1")
            object.__setattr__(self, "only_at", mask.astype(bool))

    def notes(self) -> list[str]:
        """Describe what is allowed, as a report's notes do.

        Returns:
            One sentence for each field that is set.
        """
        notes = []
        if self.rtol is not None:
            notes.append(f"Accepted: a relative difference of {self.rtol:g}.")
        if self.precision is not None:
            notes.append(f"Accepted: the precision of {self.precision}.")
        if self.ignore:
            notes.append(f"Accepted without comparing: {', '.join(self.ignore)}.")
        if self.only_at is not None:
            notes.append(
                f"Accepted without comparing: {np.mean(~self.only_at):.0%} of the positions."
            )
        return notes


NOTHING = Accept()


def checked_accept(accept: Accept | None) -> Accept:
    if not isinstance(accept, Accept | None):
        raise TypeError(f"accept is a {type(accept).__name__}; pass a parity.Accept")
    return accept or NOTHING


def accepted_precision(accept: Accept) -> Precision:
    return FLOAT64 if accept.precision is None else precision_named(accept.precision)


def is_ignored(name: str, ignore: Iterable[str]) -> bool:
    return any(name == one or name.startswith((f"{one}[", f"{one}.")) for one in ignore)


def for_outputs(accept: Accept, outputs: Iterable[str]) -> Accept:
    """For a repeated comparison, whose variables no longer include the ignored gradients."""
    return replace(accept, ignore=[name for name in outputs if is_ignored(name, accept.ignore)])


def aligned(mask: Array, shape: tuple[int, ...]) -> Array | None:
    """The mask with axes of size 1 added, so that it broadcasts to `shape`. None if it cannot."""
    for axes in itertools.combinations(range(len(shape)), mask.ndim):
        sizes = dict(zip(axes, mask.shape, strict=True))
        if all(size in (1, shape[axis]) for axis, size in sizes.items()):
            return mask.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return None


def check_ignored(accept: Accept, names: Sequence[str]) -> None:
    """Raise if `accept` ignores something that is not among `names`."""
    unknown = [one for one in accept.ignore if not any(is_ignored(n, [one]) for n in names)]
    if unknown:
        raise ValueError(
            f"ignore has {unknown[0]!r}, which is not the name of an output or a gradient; "
            f"the names are {', '.join(names[:10])}{' and more' if len(names) > 10 else ''}"
        )
