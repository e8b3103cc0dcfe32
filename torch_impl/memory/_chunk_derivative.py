"""The backward pass of one chunk, by hand. `d_x` is the outer loss's gradient in `x`."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._chunk import Chunk, add_outer_, read_layer
from torch_impl.memory._network import Factors, Weights


class ChunkGradient:
    """Gathers the gradients in a chunk's fields. Call `write`, then `read`, then `updates`.

    Each of them also changes the gradients in the weights that it is given, in place.
    """

    def __init__(self, chunk: Chunk, updates: Factors, weights: Weights, momentum: Weights) -> None:
        self._chunk, self._updates = chunk, updates
        self._layers = list(zip(updates.inputs, updates.errors, weights, momentum, strict=True))
        self.d_inputs: list[Tensor] = []
        self.d_errors: list[Tensor] = []
        self.d_fields: dict[str, Tensor] = {}

    def write(self, d_weights: Weights, d_momentum: Weights, *, coefficients: bool = True) -> None:
        """Turns the gradients in the next `W` and `S` into those in this chunk's.

        Without `coefficients`, it leaves those of the write's own to `write_coefficients`.
        """
        chunk = self._chunk
        for layer, d_w, d_s in zip(self._layers, d_weights, d_momentum, strict=True):
            outer = _OuterProducts.of(*layer[:2], d_w, d_s)
            if coefficients:
                self._add_coefficients(outer, *layer[2:], d_w, d_s)
            d_keys, d_errors = outer.d_factors(chunk)
            self.d_inputs.append(d_keys)
            self.d_errors.append(d_errors)
            d_s.mul_(chunk.momentum_b).addcmul_(chunk.last_b, d_w)
            d_w.mul_(chunk.last_a)

    def write_coefficients(self, d_weights: Weights, d_momentum: Weights) -> None:
        for layer, d_w, d_s in zip(self._layers, d_weights, d_momentum, strict=True):
            self._add_coefficients(_OuterProducts.of(*layer[:2], d_w, d_s), *layer[2:], d_w, d_s)

    def read(self, d_y: Float[Tensor, "B C Dv"], d_weights: Weights, d_momentum: Weights) -> None:
        if not self.d_inputs:  # no write has come before
            self.d_inputs, self.d_errors = (
                list(map(torch.zeros_like, x)) for x in self._updates[:2]
            )
        chunk, x, products, seen = self._chunk, self._chunk.q, [], []
        for depth, (keys, *others) in enumerate(self._layers):
            overlaps = torch.bmm(x, keys.mT)
            seen.append((x, overlaps, shares := overlaps * chunk.c))
            if depth + 1 < len(self._layers):
                products.append(read_layer(chunk, x, shares, *others))
                x = F.silu(products[-1])
        for depth in reversed(range(len(self._layers))):
            (keys, errors, w, s), (x, overlaps, shares) = self._layers[depth], seen[depth]
            d_shares = torch.bmm(d_y, errors.mT)
            d_overlaps = d_shares * chunk.c
            self.d_errors[depth].baddbmm_(shares.mT, d_y)
            self.d_inputs[depth].baddbmm_(d_overlaps.mT, x)
            add_outer_(d_weights[depth], chunk.a, x, d_y)
            add_outer_(d_momentum[depth], chunk.b, x, d_y)
            by_w, by_s = torch.bmm(d_y, w.mT), torch.bmm(d_y, s.mT)
            self._add(a=_rowwise(x, by_w), b=_rowwise(x, by_s), c=d_shares.mul_(overlaps))
            d_x = by_w.mul_(chunk.a).addcmul_(chunk.b, by_s).baddbmm_(d_overlaps, keys)
            d_y = torch.ops.aten.silu_backward(d_x, products[depth - 1]) if depth else d_x
        self._add(q=d_y)

    def updates(self, start: Weights, d_start: Weights) -> None:
        """Differentiates the inner gradient, which was taken at `start`."""
        chunk, (inputs, errors, output, hidden) = self._chunk, self._updates
        d_errors = self.d_errors
        for depth, (_, slope, _) in enumerate(hidden, 1):
            d_behind = d_errors[depth - 1] * slope
            d_errors[depth].baddbmm_(d_behind, start[depth])
            d_start[depth].baddbmm_(d_behind.mT, errors[depth])
        d_product = chunk.rate * d_errors[-1]
        self._add(rate=_rowwise(d_errors[-1], output - chunk.v), v=-d_product)
        for depth in reversed(range(len(start))):
            d_start[depth].baddbmm_(inputs[depth].mT, d_product)
            d_product = self.d_inputs[depth].baddbmm_(d_product, start[depth].mT)
            if depth:
                sigmoid, slope, behind = hidden[depth - 1]
                curvature = (sigmoid + slope).addcmul_(sigmoid, slope, value=-2)  # of SiLU
                d_product.mul_(slope).addcmul_(d_errors[depth - 1].mul_(behind), curvature)
        self._add(k=d_product)

    def _add_coefficients(
        self, outer: "_OuterProducts", w: Tensor, s: Tensor, d_w: Tensor, d_s: Tensor
    ) -> None:
        self._add(
            last_c=_rowwise(outer.right, outer.by_w), momentum_c=_rowwise(outer.right, outer.by_s)
        )
        self._add(last_a=_inner(d_w, w), last_b=_inner(d_w, s), momentum_b=_inner(d_s, s))

    def _add(self, **parts: Tensor) -> None:
        for name, part in parts.items():
            self.d_fields[name] = part.add_(self.d_fields[name]) if name in self.d_fields else part


class _OuterProducts(NamedTuple):
    """A layer's writes, turned so that `right` is the narrower factor, which is the one to scale.

    `by_w` and `by_s` are the other factor's products with `d_w` and `d_s`.
    """

    right: Float[Tensor, "B C o"]
    d_w: Float[Tensor, "B i o"]
    d_s: Float[Tensor, "B i o"]
    by_w: Float[Tensor, "B C o"]
    by_s: Float[Tensor, "B C o"]
    is_turned: bool

    @classmethod
    def of(cls, left: Tensor, right: Tensor, d_w: Tensor, d_s: Tensor) -> Self:
        if is_turned := left.shape[2] < right.shape[2]:
            left, right, d_w, d_s = right, left, d_w.mT, d_s.mT
        return cls(right, d_w, d_s, torch.bmm(left, d_w), torch.bmm(left, d_s), is_turned)

    def d_factors(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The gradients in the keys and in the errors. It uses up `by_w`."""
        d_left = torch.bmm(chunk.last_c * self.right, self.d_w.mT)
        d_left.baddbmm_(chunk.momentum_c * self.right, self.d_s.mT)
        d_right = self.by_w.mul_(chunk.last_c).addcmul_(chunk.momentum_c, self.by_s)
        return (d_right, d_left) if self.is_turned else (d_left, d_right)


def _rowwise(x: Float[Tensor, "B C D"], y: Float[Tensor, "B C D"]) -> Float[Tensor, "B C 1"]:
    return (x * y).sum(2, keepdim=True)


def _inner(x: Float[Tensor, "B i o"], y: Float[Tensor, "B i o"]) -> Float[Tensor, "B 1 1"]:
    """With no temporary of the weights' size."""
    return torch.bmm(x.reshape(len(x), 1, -1), y.reshape(len(y), 1, -1).mT)
