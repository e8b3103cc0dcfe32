"""The memory network `M(x; W)`, and its gradient with respect to `W`, written out by hand."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_impl._sums import wide_dtype
from twinspec.memory import LENGTH_EPSILON

Weights = Sequence[Float[Tensor, "B d_in d_out"]]


def read(x: Float[Tensor, "B T Dk"], weights: Weights) -> Float[Tensor, "B T Dv"]:
    """`M(x; W)`: an MLP without biases, with SiLU between its layers."""
    for layer in weights[:-1]:
        x = F.silu(torch.bmm(x, layer))
    return torch.bmm(x, weights[-1])


class Activation(NamedTuple):
    """What the hand-written backward pass needs of one SiLU."""

    sigmoid: Float[Tensor, "B T hidden"]  # of its input
    slope: Float[Tensor, "B T hidden"]  # its derivative
    upstream: Float[Tensor, "B T hidden"]  # the gradient with respect to its output


class Factors(NamedTuple):
    """A gradient with respect to `W`, in factored form.

    Token `t`'s gradient for a layer is the outer product of row `t` of `inputs` and of `errors`.

    Attributes:
        inputs: Each layer's input.
        errors: The gradient with respect to each layer's output.
        output: `M(keys)`, for the hand-written backward pass.
        activations: One for each SiLU, for the same purpose.
    """

    inputs: list[Float[Tensor, "B T d_in"]]
    errors: list[Float[Tensor, "B T d_out"]]
    output: Float[Tensor, "B T Dv"]
    activations: list[Activation]


def gradient_factors(
    keys: Float[Tensor, "B T Dk"], weights: Weights, output_gradient: Callable[[Tensor], Tensor]
) -> Factors:
    """Backpropagates through `M(keys)`. `output_gradient` maps that output to the loss's gradient."""
    product = torch.bmm(keys, weights[0])
    if len(weights) == 1:
        return Factors([keys], [output_gradient(product)], product, [])
    sigmoid = product.sigmoid()
    later = gradient_factors(product * sigmoid, weights[1:], output_gradient)
    slope = torch.lerp(later.inputs[0], product.new_ones(()), sigmoid)  # SiLU's derivative
    upstream = torch.bmm(later.errors[0], weights[1].mT)
    error = upstream * slope
    activations = [Activation(sigmoid, slope, upstream), *later.activations]
    return Factors([keys, *later.inputs], [error, *later.errors], later.output, activations)


def unit(x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    """Scales the last axis to length 1."""
    return x * (x.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()


def widen(x: Tensor) -> Tensor:
    """Upcasts to at least float32."""
    return x.to(wide_dtype(x.dtype))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
