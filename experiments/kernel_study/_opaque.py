"""Operators in 16 bits that cannot be widened, with a gradient that is right, 5% off or zero."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import parity

FACTORS = {"right": 1.0, "5% too large": 1.05, "5% too small": 0.95, "zero": 0.0}
_FUNCTIONS: list[tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = [
    (lambda q, k, v: (q @ k.T / 32**0.5).softmax(-1) @ v, [(64, 32)] * 3),
    (lambda x, weight: functional.layer_norm(x, (128,), weight), [(16, 128), (128,)]),
    (lambda gate, up: functional.silu(gate) * up, [(16, 128)] * 2),
    (lambda x, weight: (x @ weight).relu(), [(32, 64), (64, 32)]),
    (lambda logits: functional.cross_entropy(logits, torch.arange(32)), [(32, 100)]),
]


def opaque(fn: Callable[..., Tensor], dtype: torch.dtype, factor: float) -> Callable[..., Tensor]:
    """Computes in float32 and returns 16 bits. The first input's gradient is times `factor`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *xs: Tensor) -> Tensor:
            if xs[0].element_size() != 2:  # as a compiled extension would check
                raise TypeError("16 bits only")
            ctx.save_for_backward(*xs)
            return fn(*(x.float() for x in xs)).to(dtype)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                xs = [x.detach().float().requires_grad_() for x in ctx.saved_tensors]
                first, *rest = torch.autograd.grad(fn(*xs), xs, upstream[0].float())
            return tuple(gradient.to(dtype) for gradient in (first * factor, *rest))

    return Kernel.apply


def verdicts(factor: float, draws: int) -> Iterator[tuple[str, str]]:
    """Those of `compare` and of `check_gradients`, for each function and dtype in turn."""
    cases = itertools.cycle(itertools.product(("bfloat16", "float16"), _FUNCTIONS))
    for seed, (name, (fn, shapes)) in zip(range(draws), cases, strict=False):
        torch.manual_seed(seed)
        kernel = opaque(fn, dtype := getattr(torch, name), factor)
        args = [torch.randn(shape).to(dtype) for shape in shapes]
        options: Any = {"accept": parity.Accept(precision=name), "seed": seed}
        yield (
            parity.compare(fn, kernel, *args, frameworks=("torch", "torch"), **options).verdict,
            parity.check_gradients(kernel, *args, **options).verdict,
        )
