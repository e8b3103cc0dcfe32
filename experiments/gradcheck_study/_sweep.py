"""Well-conditioned pairs whose derivative has a fault of a chosen size."""

from collections.abc import Callable
from typing import Any

from experiments.gradcheck_study._problems import Function, Pair, derivative, normal

FAULT_SIZES = tuple(10.0**exponent for exponent in range(-13, 0))
_SIZE = 200

_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "sine": (lambda xp, x: xp.sin(x), lambda xp, x, g: g * xp.cos(x)),
    "sum of exponentials": (lambda xp, x: xp.exp(x).sum(), lambda xp, x, g: g * xp.exp(x)),
    "running sum of squares": (
        lambda xp, x: xp.cumsum(x**2, 0),
        lambda xp, x, g: 2 * x * (g.sum() - xp.cumsum(g, 0) + g),
    ),
}
EXTENTS: dict[str, Callable[[Any], Any]] = {
    "the whole gradient": lambda xp: xp.arange(_SIZE) >= 0,
    f"one element of {_SIZE}": lambda xp: xp.arange(_SIZE) == _SIZE // 3,
}


def faulty_pairs(extent: str, size: float) -> list[Pair]:
    """Each function with the gradient `1 + size` times too large over `extent`."""

    def skewed(backward: Function) -> Function:
        return lambda xp, x, g: (
            backward(xp, x, g) * xp.where(EXTENTS[extent](xp), xp.full_like(x, 1 + size), 1)
        )

    return [
        derivative(name, normal((_SIZE,)), forward, backward, skewed(backward))[1]
        for name, (forward, backward) in _FUNCTIONS.items()
    ]
