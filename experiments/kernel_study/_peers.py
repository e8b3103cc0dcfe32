"""The checks that kernels' own tests usually make, on a kernel that runs as it is written."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity._backends import make_sides
from parity._backends.torch_widening import Target, Widening
from parity._core.arrays import Array, widened
from parity._core.inputs import Constant, Inputs
from parity._core.side import UNCHANGED, Framework

# For rtol and atol alike. Liger-Kernel's tests and Triton's tutorials take these or looser ones.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_NUMBERS = itertools.count()


def allclose_fails(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    args: tuple[Any, ...],
    framework: Framework,
) -> bool:
    """On the outputs and the gradients. An access out of bounds counts, as a crash would."""
    inputs = Inputs.of(args)

    def cotangents(outputs: Any) -> list[dict[Any, Array]]:
        rng = np.random.default_rng(0)
        return [{path: rng.normal(size=array.shape) for path, array in outputs.items()}]

    sides = make_sides(reference, kernel, ("torch", framework))
    for side in sides:
        side.contiguous = True
    try:
        ours, theirs = (side.evaluate(inputs, cotangents) for side in sides)
    except IndexError:
        return True
    tolerance = TOLERANCES[inputs.precision.name]
    return not all(
        np.allclose(widened(found[path]), widened(array), tolerance, tolerance)
        for expected, found in zip(ours, theirs, strict=True)
        for path, array in expected.items()
    )


def opcheck_fails(
    reference: Callable[..., Any], kernel: Callable[..., Any], args: tuple[Any, ...]
) -> bool:
    """The forward pass as a custom operator. opcheck has no reference for its values."""

    def flat(fn: Callable[..., Any], xs: list[Tensor]) -> list[Tensor]:
        found = fn(*(x.clone() for x in xs))
        return [y.contiguous() for y in (found if isinstance(found, list) else [found])]

    def forward(xs: list[Tensor]) -> list[Tensor]:
        return flat(kernel, xs)

    op = torch.library.custom_op(f"study::kernel{next(_NUMBERS)}", forward, mutates_args=())
    op.register_fake(lambda xs: flat(reference, xs))
    with Widening(UNCHANGED, Target()).kernels():
        tensors = [x.value if isinstance(x, Constant) else x for x in args]
        results = torch.library.opcheck(op, (tensors,), raise_exception=False)
    return any(result != "SUCCESS" for result in results.values())
