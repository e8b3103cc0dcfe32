"""Hints read from the shape of the error between two arrays."""

from collections.abc import Callable

import numpy as np

from parity._core.arrays import Array, finite_or_zero, largest, norm, widened


def from_shape(ours: Array, theirs: Array, kind: str) -> str:
    """The first pattern that `theirs`, from JAX, bears to `ours`, from torch; or an empty string."""
    if ours.size != theirs.size:
        return ""
    ours, theirs = (finite_or_zero(widened(array) * 1.0).ravel() for array in (ours, theirs))
    if np.array_equal(ours, theirs):
        return ""
    return next(filter(None, (pattern(ours, theirs, kind) for pattern in _PATTERNS)), "")


def common_factor(ours: Array, theirs: Array) -> float | None:
    """The `c` for which `theirs = c * ours`, if several elements bear one out."""
    if np.count_nonzero(ours) < 2:
        return None
    unit = ours / largest(ours)
    factor = float((np.vdot(unit, theirs) / np.vdot(unit, ours)).real)
    return factor if _explains(factor * ours, ours, theirs) else None


def _explains(guess: Array, ours: Array, theirs: Array) -> bool:
    return norm(guess - theirs) <= 1e-4 * norm(ours - theirs)


def _cut_gradient(ours: Array, theirs: Array, kind: str) -> str:
    if kind != "gradient" or (ours.any() and theirs.any()):
        return ""
    side, call = ("JAX", "stop_gradient") if ours.any() else ("torch", "detach")
    return f"The gradient is 0 in {side} alone: likely a `{call}` there, or an unused input."


def _scale(ours: Array, theirs: Array, kind: str) -> str:
    factor = common_factor(ours, theirs)
    if factor is None:
        return ""
    cause = "a sign" if np.isclose(factor, -1) else "a missing scale, or a sum in place of a mean"
    return f"JAX's {kind} is {factor:.8g} times torch's throughout: likely {cause}."


def _order(ours: Array, theirs: Array, _: str) -> str:
    if norm(np.sort(ours) - np.sort(theirs)) > 1e-4 * norm(ours - theirs):
        return ""
    return (
        "The same values come in another order: likely a transposed axis, or feature maps flattened "
        "channels-last. Move the channels first with `jnp.moveaxis(x, -1, 1)` before flattening."
    )


def _offset(ours: Array, theirs: Array, kind: str) -> str:
    offset = (theirs - ours).mean()
    if ours.size < 3 or not _explains(ours + offset, ours, theirs):
        return ""
    return f"JAX's {kind} is torch's {offset:+.6g} throughout: likely a constant term."


def _float32_rounding(ours: Array, theirs: Array, _: str) -> str:
    if not 1e-10 < norm(ours - theirs) / (norm(ours) or 1) < 2e-7:
        return ""
    return (
        "The gap is the size of a float32 rounding: likely a constant or table that was worked out "
        "in float32 before the call. Build it in float64, or pass it to both sides as an argument."
    )


_PATTERNS: tuple[Callable[[Array, Array, str], str], ...] = (
    _cut_gradient,
    _float32_rounding,
    _scale,
    _order,
    _offset,
)
