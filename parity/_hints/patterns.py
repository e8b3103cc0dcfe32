"""Hints from the pattern of the error: a zero gradient, a scale, a permutation or an offset."""

from collections.abc import Callable

import numpy as np

from parity._core.arrays import Array, finite_or_zero, max_abs, norm, widened
from parity._hints.hint import NO_HINT, Hint


def from_pattern(ours: Array, theirs: Array, kind: str) -> Hint:
    """The hint for the first pattern that relates `theirs` to `ours`, if there is one."""
    if ours.size != theirs.size:
        return NO_HINT
    ours, theirs = (finite_or_zero(widened(array) * 1.0).ravel() for array in (ours, theirs))
    if np.array_equal(ours, theirs):
        return NO_HINT
    hints = (pattern(ours, theirs, kind) for pattern in _PATTERNS)
    return next(filter(None, hints), NO_HINT)


def common_factor(ours: Array, theirs: Array) -> float | None:
    """The `c` for which `theirs = c * ours`, if at least two elements support one."""
    if np.count_nonzero(ours) < 2:
        return None
    unit = ours / max_abs(ours)
    factor = float((np.vdot(unit, theirs) / np.vdot(unit, ours)).real)
    return factor if _explains(factor * ours, ours, theirs) else None


def format_factor(factor: float) -> str:
    return (
        f"{factor:.8g}"
        if abs(factor - 1) > 1e-5
        else f"1 {'+' if factor > 1 else '-'} {abs(factor - 1):.3g}"
    )


def _explains(guess: Array, ours: Array, theirs: Array) -> bool:
    return norm(guess - theirs) <= 1e-4 * norm(ours - theirs)


def _zero_gradient(ours: Array, theirs: Array, kind: str) -> Hint:
    if kind != "gradient" or (ours.any() and theirs.any()):
        return NO_HINT
    side = "$theirs" if ours.any() else "$ours"
    return Hint(
        "stopped_gradient",
        f"The gradient is 0 only in {side}: likely a `detach` or `stop_gradient` there, or an unused input.",
    )


def _scale(ours: Array, theirs: Array, kind: str) -> Hint:
    factor = common_factor(ours, theirs)
    if not factor:
        return NO_HINT
    cause = "a sign" if np.isclose(factor, -1) else "a missing scale, or a sum instead of a mean"
    return Hint(
        "scale",
        f"$theirs's {kind} is {format_factor(factor)} times $ours's throughout: likely {cause}.",
    )


def _permutation(ours: Array, theirs: Array, _: str) -> Hint:
    if norm(np.sort(ours) - np.sort(theirs)) > 1e-4 * norm(ours - theirs):
        return NO_HINT
    return Hint(
        "permutation",
        "The same values appear in another order: likely a transposed axis, or feature maps flattened "
        "channels-last.",
        "Move the channels first with `jnp.moveaxis(x, -1, 1)` before flattening.",
    )


def _offset(ours: Array, theirs: Array, kind: str) -> Hint:
    offset = (theirs - ours).mean()
    if ours.size < 3 or not _explains(ours + offset, ours, theirs):
        return NO_HINT
    return Hint(
        "offset", f"$theirs's {kind} is $ours's {offset:+.6g} throughout: likely a constant term."
    )


_PATTERNS: tuple[Callable[[Array, Array, str], Hint], ...] = (
    _zero_gradient,
    _scale,
    _permutation,
    _offset,
)
