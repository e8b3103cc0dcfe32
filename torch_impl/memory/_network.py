"""The memory's own network `M(x; W)`, and its gradient in `W`, written out by hand."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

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


def gradient_factors(
    keys: Float[Tensor, "B T Dk"], weights: Weights, output_gradient: Callable[[Tensor], Tensor]
) -> tuple[list[Float[Tensor, "B T d_in"]], list[Float[Tensor, "B T d_out"]]]:
    """Token `t`'s gradient in a layer is the outer product of the two results' rows `t`.

    `output_gradient` takes `M(keys)` to the loss's gradient in it.
    """
    inputs, slopes = [keys], []
    for layer in weights[:-1]:
        before = torch.bmm(inputs[-1], layer)
        opening = before.sigmoid()
        inputs.append(before * opening)
        slopes.append(torch.lerp(inputs[-1], before.new_ones(()), opening))  # SiLU's derivative
    errors = [output_gradient(torch.bmm(inputs[-1], weights[-1]))]
    for layer, slope in zip(weights[:0:-1], slopes[::-1], strict=True):
        errors.insert(0, torch.bmm(errors[0], layer.mT) * slope)
    return inputs, errors


def unit(x: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    return x * (x.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
