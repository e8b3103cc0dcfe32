"""Compares two functions."""

from collections.abc import Callable
from typing import Any

from parity._backends import make_sides
from parity._core.accept import Accept, checked_accept
from parity._core.comparison import compare_sides
from parity._core.inputs import Inputs
from parity._core.side import Framework
from parity._hints.functions import explained
from parity._report import Report
from twinspec.checks import check_integer


def compare(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    *args: Any,
    frameworks: tuple[Framework, Framework] = ("torch", "jax"),
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check that two functions give the same outputs and gradients.

    Both run in float64, with their own casts widened, and may differ by what rounding errors in the
    inputs explain. Then each runs unchanged, at the inputs' dtype, and is measured against that.

    Example:
        >>> import jax, numpy as np, torch
        >>> x = np.linspace(-3, 3, 7, dtype=np.float32)
        >>> compare(torch.nn.functional.gelu, jax.nn.gelu, x).verdict
        'differ'
        >>> exact = lambda x: jax.nn.gelu(x, approximate=False)
        >>> compare(torch.nn.functional.gelu, exact, x).verdict
        'agree'
        >>> compare(torch.square, lambda x: x * x, x, frameworks=("torch", "torch")).verdict
        'agree'

    Args:
        torch_fn: The first function. It takes `args` as its framework's arrays, and returns a
            pytree of arrays or numbers.
        jax_fn: The second.
        args: NumPy, torch or JAX arrays, or pytrees of them. Every floating array's gradient is
            checked unless it is wrapped in `Constant`. Anything else is passed on as it is.
        frameworks: Those of the two functions: any two of "torch", "jax" and "numpy". With NumPy,
            only the outputs are compared.
        accept: Differences to allow.
        seed: Chooses the random cotangents and probes.
    """
    check_integer("seed", seed)
    sides, inputs = make_sides(torch_fn, jax_fn, frameworks), Inputs.of(args, torch_fn)
    return explained(compare_sides(*sides, inputs, seed=seed, accept=checked_accept(accept)))
