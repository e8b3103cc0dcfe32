"""Compares two functions."""

from collections.abc import Callable
from typing import Any

from parity._backends import make_side
from parity._core.comparison import compare_sides
from parity._core.inputs import Inputs
from parity._hints.functions import explained
from parity._report import Report
from twinspec.checks import check_integer


def compare(
    torch_fn: Callable[..., Any], jax_fn: Callable[..., Any], *args: Any, seed: int = 0
) -> Report:
    """Check that a torch function and a JAX function give the same outputs and gradients.

    Both run in float64, and may differ by what rounding errors in the inputs explain. If the inputs
    are narrower, each side is also run at that dtype and measured against its own float64 run.

    Example:
        >>> import jax, torch
        >>> x = np.linspace(-3, 3, 7, dtype=np.float32)
        >>> compare(torch.nn.functional.gelu, jax.nn.gelu, x).verdict
        'differ'
        >>> exact = lambda x: jax.nn.gelu(x, approximate=False)
        >>> compare(torch.nn.functional.gelu, exact, x).verdict
        'agree'

    Args:
        torch_fn: Takes `args` as tensors; returns arrays or numbers, nested in any way.
        jax_fn: The same in JAX.
        args: NumPy, torch or JAX arrays, or pytrees of them. Every floating array's gradient is
            checked unless it is wrapped in `Constant`. Anything else is passed on as it is.
        seed: Chooses the random cotangents and probes.
    """
    check_integer("seed", seed)
    left = make_side(torch_fn, "torch")
    right = make_side(jax_fn, "jax")
    return explained(compare_sides(left, right, Inputs.of(args, torch_fn), seed=seed))
