"""One function in one framework, behind an interface that speaks NumPy."""

from collections.abc import Callable
from typing import Any, Literal

from parity._backends.device import Device
from parity._core.side import Cotangents, Evaluation, Narrowing, Side

Framework = Literal["torch", "jax"]


def make_side(
    fn: Callable[..., Any],
    framework: Framework,
    name: str | None = None,
    device: Device | None = None,
) -> Side:
    """Wrap `fn`, importing its framework alone."""
    if not callable(fn):
        raise TypeError(
            f"the {name or framework} function is a {type(fn).__name__}; pass a callable"
        )
    if framework == "torch":
        from parity._backends.torch_side import TorchSide

        return TorchSide(fn, name or framework, device)
    if framework == "jax":
        from parity._backends.jax_side import JaxSide

        return JaxSide(fn, name or framework)
    raise ValueError(f"framework is {framework!r}; choose 'torch' or 'jax'")


__all__ = ["Cotangents", "Evaluation", "Framework", "Narrowing", "Side", "make_side"]
