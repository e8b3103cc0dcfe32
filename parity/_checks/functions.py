"""Compares two functions."""

from collections.abc import Callable
from typing import Any

from parity._backends import make_sides
from parity._checks.kernel_inputs import beyond_the_example
from parity._core.accept import Accept, checked_accept
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.side import Framework, Side
from parity._core.usage import check_usage
from parity._hints.functions import explain
from parity._isolation import isolated
from parity._report import Report
from twinspec.checks import check_integer


def compare(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    *args: Any,
    frameworks: tuple[Framework, Framework] = ("torch", "jax"),
    accept: Accept | None = None,
    explore: bool = True,
    seed: int = 0,
) -> Report:
    """Check that two functions give the same outputs and gradients.

    First both functions run in float64, with any casts inside them widened to float64. Outputs are
    compared, and so are gradients under random cotangents. Each element may differ by what rounding
    explains:

        tolerance = 4096 * eps * |value| + 64 * sensitivity + 16 * (the tensor's largest such error)

    Here `eps` is 2^-52, and `sensitivity` is how much the element changes when the inputs change by a
    rounding error. For a well-conditioned function this is about 1e-12 of each element.

    If they agree, each function then runs unchanged, in the dtype of the inputs. The verdict is
    "precision" if one of them is far less accurate than the other.

    Args:
        torch_fn: The first function. It receives `args` as arrays of its own framework, and returns
            a pytree of arrays or numbers.
        jax_fn: The second function, which is called in the same way.
        *args: NumPy, torch or JAX arrays, or pytrees of them. The gradient of every floating array is
            checked, unless it is wrapped in `Constant`. Other values are passed on unchanged.
        frameworks: The frameworks of the two functions, each "torch", "jax" or "numpy". If one is
            "numpy", only the outputs are compared.
        accept: Differences to allow.
        explore: Whether a Triton or Pallas kernel that agrees is also tried on sizes that fill no
            block, and in torch on strided inputs.
        seed: The seed for the random cotangents and perturbations.

    Returns:
        A report. On a mismatch it gives the source lines in `origin` and likely causes in `hints`,
        where they can be found. If a function raises, that is a finding in the report.

    Examples:
        torch's GELU is exact by default, and JAX's uses the tanh approximation:

        >>> import jax, numpy as np, torch
        >>> from parity import compare
        >>> x = np.linspace(-3, 3, 7, dtype=np.float32)
        >>> report = compare(torch.nn.functional.gelu, jax.nn.gelu, x)
        >>> report.verdict
        'differ'
        >>> print(report.hints[0])
        Likely GELU: torch uses the exact form and JAX the tanh form.
        Call `jax.nn.gelu(x, approximate=False)`.
        >>> compare(torch.nn.functional.gelu, lambda x: jax.nn.gelu(x, approximate=False), x).verdict
        'agree'
    """
    check_integer("seed", seed)
    with isolated(torch_fn, jax_fn, args=args):
        sides, inputs = make_sides(torch_fn, jax_fn, frameworks), Inputs.of(args, torch_fn)
        comparison = compare_functions(sides, inputs, checked_accept(accept), seed)
        return explain(beyond_the_example(comparison, inputs) if explore else comparison)


def compare_functions(
    sides: tuple[Side, Side], inputs: Inputs, accept: Accept, seed: int
) -> Comparison:
    comparison = compare_sides(*sides, inputs, seed=seed, accept=accept)
    if comparison.runs and comparison.report.verdict != "differ":
        check_usage(comparison.runs, comparison.report, accept)
    return comparison
