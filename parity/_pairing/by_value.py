"""Holds the weights that a port was given against those that its use of them calls for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from parity._core.arrays import FLOAT32, Array, epsilon, is_coarser, is_inexact, precision_of
from parity._models.model import Model
from parity._pairing.by_execution import values_of
from parity._pairing.by_name import model_names, some
from parity._pairing.links import Link
from parity._report import Finding

_UNFILLED = "Likely an array that the converter never filled, or else one that it reworks."


@dataclass
class Audit:
    """Of the right model's arrays.

    Attributes:
        links: Those of the arrays that hold just what their links would give them.
        faults: What is wrong with the others. A converter may rework a weight for a good reason,
            so these count only if the outputs differ too.
        unchecked: The left weights that have, in whole or part, no counterpart by value.
    """

    links: list[Link] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def audit(left: Model, right: Model, links: Sequence[Link]) -> Audit:
    ours, theirs = model_names(left, right)
    weights = {name: values_of(left, name) for name in left.arrays}
    found, rounded, wrong = Audit(), {}, []
    for link in links:
        wanted, held = link.value(weights), link.held_in(values_of(right, link.right_name))
        if not _holds(held, wanted, is_sum=bool(link.addend)):
            wrong.append((link, wanted, held))
        elif not link.addend and is_inexact(held) and not _holds(held.astype(wanted.dtype), wanted):
            rounded[link.right_name] = precision_of(held)
    known = {_fingerprint(wanted): link.left_name for link, wanted, _ in wrong}
    faults: dict[str, Finding] = {}
    for link, wanted, held in wrong:
        faults.setdefault(link.right_name, _fault(link, wanted, held, known, ours))
    linked = {link.right_name for link in links}
    if strays := [n for n in (*right.parameters, *right.statistics) if n not in linked]:
        whole = {_fingerprint(array) for array in weights.values() if is_inexact(array)}
        message = f"it has no counterpart by value in {ours}"
        faults |= {
            name: Finding(kind="structure", where=name, message=message, hint=_UNFILLED)
            for name in strays
            if _fingerprint(values_of(right, name)) not in whole
        }
    # Where order alone paired an array, its values are the better evidence.
    guessed = {link.right_name for link in links if link.paired_by == "order"}
    sources = {_fingerprint(link.value(weights)) for link in links} if guessed else set()
    excused = {
        k.right_name for k, _, held in wrong if _is_telling(held) and _fingerprint(held) in sources
    }
    found.faults = [fault for name, fault in faults.items() if name not in guessed & excused]
    found.links = [link for link in links if link.right_name not in faults]
    doubtful = {name for link in links if link.right_name in faults for name in link.sources}
    paired = {name for link in links for name in link.sources}
    found.unchecked = [name for name in left.parameters if name in doubtful or name not in paired]
    if narrow := [name for name, precision in rounded.items() if is_coarser(precision, FLOAT32)]:
        found.findings.append(
            Finding(
                kind="precision",
                where=narrow[0],
                message=f"{theirs} holds {some(narrow, 4)} rounded to {rounded[narrow[0]]}",
                hint="The mathematics was compared with the weights as they were before that.",
            )
        )
    return found


def _is_telling(array: Array) -> bool:
    return bool((array != array.flat[0]).any())


def _holds(held: Array, wanted: Array, *, is_sum: bool = False) -> bool:
    if is_sum:
        scale = max(epsilon(precision_of(held)), epsilon(precision_of(wanted)))
        return np.allclose(held, wanted, 2 * scale, 2 * scale * float(np.abs(wanted).max()))
    return np.array_equal(held, wanted.astype(held.dtype, copy=False), equal_nan=is_inexact(held))


def _fingerprint(array: Array) -> tuple[int, bytes]:
    """The same for any order of the values."""
    return array.size, np.sort(array.astype(np.float32), axis=None)[
        :: array.size // 64 + 1
    ].tobytes()


def _fault(
    link: Link, wanted: Array, held: Array, known: dict[tuple[int, bytes], str], ours: str
) -> Finding:
    source = f"{ours}'s {link.left_name}"
    own = _fingerprint(wanted.astype(held.dtype))
    is_constant = not _is_telling(held)
    if _fingerprint(held) == own:
        is_transposed = held.ndim == 2 and held.shape[0] == held.shape[1] and _holds(held.T, wanted)
        if not is_transposed:
            message = f"it holds the values of {source}, but in another order"
        elif link.arrangement.is_transposed:
            message = f"it holds {source} untransposed, but is used as its transpose"
        else:
            message = f"it holds {source} transposed, but the port uses it untransposed"
        hint = "Likely a transpose that the converter, or the port where it uses this array, has wrong."
    elif not is_constant and (other := known.get(_fingerprint(held))):
        message = f"it holds {ours}'s {other}, but is used as {link.left_name} is"
        hint = "Likely two weights that are swapped, by the converter or where the port uses them."
    else:
        content = (
            f"is {float(held.flat[0].real):g} throughout" if is_constant else "holds other values"
        )
        message = f"it has no counterpart by value: it is used as {source} is, but {content}"
        hint = _UNFILLED
    return Finding(kind="structure", where=link.right_name, message=message, hint=hint)
