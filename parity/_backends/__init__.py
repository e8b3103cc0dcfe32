"""Wraps a function of any framework in an interface that takes and returns NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from parity._backends.numpy_side import NumpySide
from parity._core.side import Framework, Side


def make_side(
    fn: Callable[..., Any],
    framework: Framework,
    name: str | None = None,
    device: str | None = None,
) -> Side:
    """Wrap `fn`. Only its own framework is imported."""
    if framework not in get_args(Framework):
        raise ValueError(f"framework is {framework!r}; choose from {get_args(Framework)}")
    name = name or framework
    if not callable(fn):
        raise TypeError(f"the {name} function is a {type(fn).__name__}; pass a callable")
    if framework == "torch":
        from parity._backends.torch_side import TorchSide

        return TorchSide.on(device, fn, name)
    if framework == "jax":
        from parity._backends.jax_side import JaxSide

        return JaxSide(fn, name)
    return NumpySide(fn, name)


def make_sides(
    left: Callable[..., Any],
    right: Callable[..., Any],
    frameworks: Sequence[Framework],
    devices: Sequence[str | None] = (None, None),
) -> tuple[Side, Side]:
    check_frameworks(frameworks)
    first, second = frameworks
    names = (first, second) if first != second else (f"{first} (first)", f"{second} (second)")
    return make_side(left, first, names[0], devices[0]), make_side(
        right, second, names[1], devices[1]
    )


def check_frameworks(frameworks: Sequence[Framework]) -> None:
    known = get_args(Framework)
    is_pair = isinstance(frameworks, tuple | list) and len(frameworks) == 2
    if not (is_pair and all(framework in known for framework in frameworks)):
        raise ValueError(
            f"frameworks is {frameworks!r}; pass two of {known}, such as ('torch', 'torch')"
        )
