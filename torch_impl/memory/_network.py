"""The memory's own network `M(x; W)`, and its gradient in `W`, written out by hand."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from twinspec.memory import LENGTH_EPSILON

Weights = Sequence[Float[Tensor, "B d_in d_out"]]


def read(x: Float[Tensor, "B T Dk"], weights: Weights) -> Float[Tensor, "B T Dv"]:
    for layer in weights[:-1]:
        x = F.silu(torch.bmm(x, layer))
    return torch.bmm(x, weights[-1])


class Factors(NamedTuple):
    """Token `t`'s gradient in a layer is the outer product of row `t` of its input and of its error.

    Attributes:
        output: `M(keys)`.
        hidden: For each SiLU: its input's sigmoid, its slope, and the error behind it.
    """

    inputs: list[Float[Tensor, "B T d_in"]]
    errors: list[Float[Tensor, "B T d_out"]]
    output: Float[Tensor, "B T Dv"]
    hidden: list[tuple[Float[Tensor, "B T d_out"], ...]]


def gradient_factors(
    keys: Float[Tensor, "B T Dk"], weights: Weights, output_gradient: Callable[[Tensor], Tensor]
) -> Factors:
    """`output_gradient` takes `M(keys)` to the loss's gradient in it."""
    product = torch.bmm(keys, weights[0])
    if len(weights) == 1:
        return Factors([keys], [output_gradient(product)], product, [])
    sigmoid = product.sigmoid()
    later = gradient_factors(product * sigmoid, weights[1:], output_gradient)
    slope = torch.lerp(later.inputs[0], product.new_ones(()), sigmoid)  # SiLU's derivative
    behind = torch.bmm(later.errors[0], weights[1].mT)
    hidden = [(sigmoid, slope, behind), *later.hidden]
    return Factors([keys, *later.inputs], [behind * slope, *later.errors], later.output, hidden)


def unit(x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    return x * (x.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
