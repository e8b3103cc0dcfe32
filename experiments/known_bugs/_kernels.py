"""Bugs in Triton kernels, each compared with the same function in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

import parity
from experiments.known_bugs._bug import Bug, Trial
from experiments.known_bugs._layers import VOCABULARY, features, tokens
from parity._backends.torch_widening import Target, Widening
from parity._core.side import UNCHANGED

LOGIT_SCALE = 0.5


@triton.jit  # type: ignore[untyped-decorator]
def _normalize(X: Any, Y: Any, n: Any, FAULTY: tl.constexpr, B: tl.constexpr) -> None:
    inside = tl.arange(0, B) < n
    at = tl.program_id(0) * n + tl.arange(0, B)
    x = tl.load(X + at, mask=inside, other=0.0)
    centered = x - tl.sum(x, 0) / n
    if not FAULTY:
        centered = tl.where(inside, centered, 0.0)
    tl.store(Y + at, centered / tl.sqrt(tl.sum(centered * centered, 0) / n + 1e-5), mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(X: Any, Y: Any, Out: Any, n: Any, B: tl.constexpr) -> None:
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(Out + at, tl.load(X + at, mask=at < n) * tl.load(Y + at, mask=at < n), mask=at < n)


@triton.jit  # type: ignore[untyped-decorator]
def _score(
    inputs: Any, outputs: Any, scale: Any, n: Any, FAULTY: tl.constexpr, B: tl.constexpr
) -> None:
    (Logits, Labels), (Loss, Slope) = inputs, outputs
    row, columns = tl.program_id(0), tl.arange(0, B)
    logits = scale * tl.load(Logits + row * n + columns, mask=columns < n, other=-float("inf"))
    label, top = tl.load(Labels + row), tl.max(logits, 0)
    total = tl.sum(tl.exp(logits - top), 0)
    tl.store(Loss + row, top + tl.log(total) - scale * tl.load(Logits + row * n + label))
    shares, target = tl.exp(logits - top) / total, tl.where(columns == label, 1.0, 0.0)
    slope = scale * shares - target if FAULTY else scale * (shares - target)
    tl.store(Slope + row * n + columns, slope, mask=columns < n)


def _layer_norm(faulty: bool, x: Tensor) -> Tensor:
    x, n = x.contiguous(), x.shape[-1]
    y = torch.empty_like(x)
    _normalize[(x.numel() // n,)](x, y, n, faulty, triton.next_power_of_2(n))
    return y


class LayerNorm(torch.autograd.Function):
    """The report is about the forward kernel, so the backward pass is torch's."""

    @staticmethod
    def forward(ctx: Any, faulty: bool, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _layer_norm(faulty, x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, torch.autograd.grad(_torchs_norm(x), x, upstream)[0]


def _product(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _multiply[(triton.cdiv(x.numel(), 32),)](x, y, out, x.numel(), 32)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, faulty: bool, x: Tensor) -> Tensor:
        x, ctx.faulty = x.contiguous(), faulty
        ctx.save_for_backward(x)
        return _product(x, x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors
        return None, 2 * _product(x, upstream if ctx.faulty else upstream.contiguous())


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, faulty: bool, logits: Tensor, labels: Tensor) -> Tensor:
        inputs, (rows, n) = (logits.contiguous(), labels.contiguous()), logits.shape
        loss, slope = logits.new_empty(rows), logits.new_empty(rows, n)
        _score[(rows,)](inputs, (loss, slope), LOGIT_SCALE, n, faulty, triton.next_power_of_2(n))
        ctx.save_for_backward(slope)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        return None, upstream[:, None] * ctx.saved_tensors[0], None


def _torchs_norm(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])


def _torchs_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(LOGIT_SCALE * logits, labels, reduction="none")


def _against(reference: Callable[..., Tensor], kernel: Callable[..., Tensor], *xs: Tensor) -> Trial:
    def outputs() -> tuple[Tensor, Tensor]:
        with Widening(UNCHANGED, Target()).kernels():  # interprets the kernel as it is written
            return reference(*xs), kernel(*xs)

    check = partial(parity.compare, reference, kernel, *xs, frameworks=("torch", "torch"))
    return Trial(check, outputs)


def _padded_variance(faulty: bool) -> Trial:
    return _against(_torchs_norm, partial(LayerNorm.apply, faulty), features())


def _strided_upstream(faulty: bool) -> Trial:
    return _against(torch.square, partial(Square.apply, faulty), features())


def _misplaced_scale(faulty: bool) -> Trial:
    example = torch.randn(6, VOCABULARY), tokens()[0]
    return _against(_torchs_loss, partial(CrossEntropy.apply, faulty), *example)


BUGS = (
    Bug(
        "the variance includes the block's unused lanes",
        "https://github.com/unslothai/unsloth/pull/1867",
        _padded_variance,
    ),
    Bug(
        "backward assumes a contiguous gradient",
        "https://github.com/pytorch/pytorch/issues/194719",
        _strided_upstream,
    ),
    Bug(
        "the logit scale misses a term of the gradient",
        "https://github.com/ServiceNow/Fast-LLM/issues/228",
        _misplaced_scale,
    ),
)
