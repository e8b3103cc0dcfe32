"""Checks that the weights loaded into a port are the ones that its computation needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity._core.arrays import (
    FLOAT32,
    Array,
    epsilon,
    is_coarser,
    is_constant,
    is_inexact,
    precision_of,
)
from parity._models.model import Model
from parity._pairing.by_name import join_names, model_names
from parity._pairing.links import Link
from parity._report import Finding

_UNFILLED = "Likely an array that the converter never filled, or else one that it transforms."


@dataclass
class Audit:
    """How the right model's arrays compare with the values that their links would give them.

    Attributes:
        links: The links of the arrays that hold exactly those values.
        faults: What is wrong with the other arrays. A converter may transform a weight on purpose,
            so these count only if the outputs differ too.
        findings: Findings that count in any case, such as weights rounded to 16 bits.
        unchecked: The left weights that have, in whole or in part, no counterpart by value.
    """

    links: list[Link] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def audit(
    left: Model, right: Model, links: Sequence[Link], explained: Collection[str] = ()
) -> Audit:
    """The right arrays in `explained` need no counterpart by value."""
    ours, theirs = model_names(left, right)
    weights = {name: left.values(name) for name in left.arrays}
    found, rounded, wrong = Audit(), {}, []
    for link in links:
        expected, actual = link.value(weights), link.extract(right.values(link.right_name))
        if not _matches(actual, expected, is_sum=bool(link.addend)):
            wrong.append((link, expected, actual))
        elif (
            not link.addend
            and is_inexact(actual)
            and not _matches(actual.astype(expected.dtype), expected)
        ):
            rounded[link.right_name] = precision_of(actual)
    known = {_fingerprint(expected): link.left_name for link, expected, _ in wrong}
    faults: dict[str, Finding] = {}
    for link, expected, actual in wrong:
        faults.setdefault(link.right_name, _fault(link, expected, actual, known, ours))
    linked = {link.right_name for link in links}.union(explained)
    if unpaired := [n for n in (*right.parameters, *right.statistics) if n not in linked]:
        whole = {_fingerprint(array) for array in weights.values() if is_inexact(array)}
        message = f"it has no counterpart by value in {ours}"
        faults |= {
            name: Finding(
                kind="structure",
                where=name,
                message=message,
                hint=_UNFILLED,
                cause="unfilled_weight",
            )
            for name in unpaired
            if _fingerprint(right.values(name)) not in whole
        }
    # If an array was paired by order alone, trust its values over that pairing.
    guessed = {link.right_name for link in links if link.paired_by == "order"}
    sources = {_fingerprint(link.value(weights)) for link in links} if guessed else set()
    found_elsewhere = {
        link.right_name
        for link, _, actual in wrong
        if not is_constant(actual) and _fingerprint(actual) in sources
    }
    found.faults = [
        fault for name, fault in faults.items() if name not in guessed & found_elsewhere
    ]
    found.links = [link for link in links if link.right_name not in faults]
    suspect = {name for link in links if link.right_name in faults for name in link.sources}
    paired = {name for link in links for name in link.sources}
    found.unchecked = [name for name in left.parameters if name in suspect or name not in paired]
    if low_precision := [
        name for name, precision in rounded.items() if is_coarser(precision, FLOAT32)
    ]:
        first = low_precision[0]
        found.findings.append(
            Finding(
                kind="precision",
                where=first,
                cause="rounded_weight",
                message=f"{theirs} holds {join_names(low_precision, 4)} rounded to {rounded[first]}",
                hint="The mathematics was compared with the weights as they were before that.",
            )
        )
    return found


def _matches(actual: Array, expected: Array, *, is_sum: bool = False) -> bool:
    if is_sum:
        scale = max(epsilon(precision_of(actual)), epsilon(precision_of(expected)))
        return np.allclose(actual, expected, 2 * scale, 2 * scale * float(np.abs(expected).max()))
    return np.array_equal(
        actual, expected.astype(actual.dtype, copy=False), equal_nan=is_inexact(actual)
    )


def _fingerprint(array: Array) -> tuple[int, bytes]:
    """Return a key that does not depend on the order of the values."""
    values = np.sort(array.astype(np.float32), axis=None)
    return array.size, values[:: array.size // 64 + 1].tobytes()


def _flipped(link: Link, array: Array) -> Array:
    """Reverse the spatial axes of an array in the right model's layout. A matrix has none."""
    layout = link.arrangement
    return np.asarray(layout._replace(flipped=not layout.flipped).to_right(layout.to_left(array)))


def _fault(
    link: Link, expected: Array, actual: Array, known: dict[tuple[int, bytes], str], ours: str
) -> Finding:
    source = f"{ours}'s {link.left_name}"
    fingerprint = _fingerprint(expected.astype(actual.dtype))
    is_filled, cause = is_constant(actual), "weight_layout"
    if _fingerprint(actual) == fingerprint and _matches(actual, _flipped(link, expected)):
        message = f"it holds the values of {source}, but in reverse order along its spatial axes"
        hint = (
            "Likely a flip of the kernel's spatial axes that the converter has left out or added. "
            "Flax's `ConvTranspose` needs one, unless it has `transpose_kernel=True`."
        )
    elif _fingerprint(actual) == fingerprint:
        is_transposed = (
            actual.ndim == 2 and actual.shape[0] == actual.shape[1] and _matches(actual.T, expected)
        )
        if not is_transposed:
            message = f"it holds the values of {source}, but in another order"
        elif link.arrangement.is_transposed:
            message = f"it holds {source} untransposed, but is used as its transpose"
        else:
            message = f"it holds {source} transposed, but the port uses it untransposed"
        hint = "Likely a transpose that the converter, or the port where it uses this array, has wrong."
    elif not is_filled and (other := known.get(_fingerprint(actual))):
        message = f"it holds {ours}'s {other}, but is used as {link.left_name} is"
        cause = "swapped_weights"
        hint = "Likely two weights that are swapped, by the converter or where the port uses them."
    else:
        content = (
            f"is {float(actual.flat[0].real):g} throughout" if is_filled else "holds other values"
        )
        message = f"it has no counterpart by value: it is used as {source} is, but {content}"
        cause, hint = "unfilled_weight", _UNFILLED
    return Finding(kind="structure", where=link.right_name, message=message, hint=hint, cause=cause)
