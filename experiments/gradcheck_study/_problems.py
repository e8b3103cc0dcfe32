"""Builds the study's pairs: each function has one correct and one faulty counterpart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

Function = Callable[..., Any]
Draw = Callable[[np.random.Generator], Any]


class Pair(NamedTuple):
    """Two functions to compare. `custom_derivative` holds the custom-backward version, by framework."""

    name: str
    faulty: bool
    torch_fn: Function
    jax_fn: Function
    draw: Draw
    custom_derivative: dict[Any, Function] | None = None

    def arguments(self, seed: int) -> tuple[Any, ...]:
        """Draw the inputs, in float32."""
        drawn = self.draw(np.random.default_rng(seed))
        arrays = map(np.asarray, drawn if isinstance(drawn, tuple) else (drawn,))
        return tuple(a.astype(np.float32) if a.dtype.kind == "f" else a for a in arrays)


def port(name: str, draw: Draw, original: Function, right: Function, wrong: Function) -> list[Pair]:
    """A torch function with two JAX ports. Finite differences cannot tell those apart."""
    return [Pair(name, False, original, right, draw), Pair(name, True, original, wrong, draw)]


def derivative(
    name: str, draw: Draw, forward: Function, right: Function, wrong: Function
) -> list[Pair]:
    """A function `(xp, x)` with two backward passes `(xp, x, g)`, where `xp` is torch or jax.numpy.

    Each pair compares torch's automatic derivative with the custom one in JAX.
    """
    pairs = []
    for faulty, backward in ((False, right), (True, wrong)):
        custom = {"torch": _in_torch(forward, backward), "jax": _in_jax(forward, backward)}
        pairs.append(Pair(name, faulty, lambda x: forward(torch, x), custom["jax"], draw, custom))
    return pairs


def normal(*shapes: tuple[int, ...], scale: float = 1.0, shift: float = 0.0) -> Draw:
    return lambda rng: tuple(shift + scale * rng.normal(size=shape) for shape in shapes)


def _in_torch(forward: Function, backward: Function) -> Function:
    class CustomBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.save_for_backward(x)
            return forward(torch, x)

        @staticmethod
        def backward(ctx: Any, g: Any) -> Any:
            return backward(torch, *ctx.saved_tensors, g)

    return CustomBackward.apply


def _in_jax(forward: Function, backward: Function) -> Function:
    fn = jax.custom_vjp(lambda x: forward(jnp, x))
    fn.defvjp(lambda x: (forward(jnp, x), x), lambda x, g: (backward(jnp, x, g),))
    return fn
