"""The backward pass of one chunk, by hand. `d_x` is the outer loss's gradient with respect to `x`."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_impl.memory._chunk import Chunk, Layer, add_outer_, layers_of, read_layer
from torch_impl.memory._network import Factors, Weights


class ChunkGradient:
    """Accumulates the gradients of a chunk's fields. Call `write`, then `read`, then `updates`.

    Each is the backward pass of that part of the chunk, and also updates, in place, the gradients of
    the weights that it is given.

    Attributes:
        d_inputs: For each layer, the gradient of `Layer.inputs`.
        d_errors: For each layer, the gradient of `Layer.errors`.
        d_fields: The gradients of the `Chunk`'s fields, by name.
    """

    def __init__(self, chunk: Chunk, updates: Factors, weights: Weights, momentum: Weights) -> None:
        self._chunk, self._updates = chunk, updates
        self._layers = layers_of(updates, weights, momentum)
        self.d_inputs: list[Tensor] = []
        self.d_errors: list[Tensor] = []
        self.d_fields: dict[str, Tensor] = {}

    def write(self, d_weights: Weights, d_momentum: Weights, *, coefficients: bool = True) -> None:
        """Turns the gradients of `W_last` and `S_last` into those of `W_0` and `S_0`.

        With `coefficients=False`, those of the write's coefficients are left to `write_coefficients`.
        """
        chunk = self._chunk
        for layer, d_w, d_s in zip(self._layers, d_weights, d_momentum, strict=True):
            outer = _OuterProducts.of(layer, d_w, d_s)
            if coefficients:
                self._add_coefficients(outer, layer, d_w, d_s)
            d_inputs, d_errors = outer.d_factors(chunk)
            self.d_inputs.append(d_inputs)
            self.d_errors.append(d_errors)
            d_s.mul_(chunk.momentum_b).addcmul_(chunk.last_b, d_w)
            d_w.mul_(chunk.last_a)

    def write_coefficients(self, d_weights: Weights, d_momentum: Weights) -> None:
        for layer, d_w, d_s in zip(self._layers, d_weights, d_momentum, strict=True):
            self._add_coefficients(_OuterProducts.of(layer, d_w, d_s), layer, d_w, d_s)

    def read(self, d_y: Float[Tensor, "B C Dv"], d_weights: Weights, d_momentum: Weights) -> None:
        """Adds the reads' contribution to the gradients of `W_0` and `S_0`."""
        if not self.d_inputs:  # `write` has not been called
            self.d_inputs = [torch.zeros_like(x) for x in self._updates.inputs]
            self.d_errors = [torch.zeros_like(x) for x in self._updates.errors]
        chunk = self._chunk
        reads, preactivations = self._recompute_reads()
        for depth in reversed(range(len(self._layers))):
            (inputs, errors, w, s), (x, dots, scores) = self._layers[depth], reads[depth]
            d_scores = torch.bmm(d_y, errors.mT)
            d_dots = d_scores * chunk.c
            self.d_errors[depth].baddbmm_(scores.mT, d_y)
            self.d_inputs[depth].baddbmm_(d_dots.mT, x)
            add_outer_(d_weights[depth], chunk.a, x, d_y)
            add_outer_(d_momentum[depth], chunk.b, x, d_y)
            via_w, via_s = torch.bmm(d_y, w.mT), torch.bmm(d_y, s.mT)
            self._add(a=_row_dots(x, via_w), b=_row_dots(x, via_s), c=d_scores.mul_(dots))
            d_x = via_w.mul_(chunk.a).addcmul_(chunk.b, via_s).baddbmm_(d_dots, inputs)
            d_y = torch.ops.aten.silu_backward(d_x, preactivations[depth - 1]) if depth else d_x
        self._add(q=d_y)

    def updates(self, start: Weights, d_start: Weights) -> None:
        """Differentiates the inner gradient, which was taken at `start`."""
        chunk, (inputs, errors, output, activations) = self._chunk, self._updates
        d_errors = self.d_errors
        for depth, activation in enumerate(activations, 1):
            d_upstream = d_errors[depth - 1] * activation.slope
            d_errors[depth].baddbmm_(d_upstream, start[depth])
            d_start[depth].baddbmm_(d_upstream.mT, errors[depth])
        d_product = chunk.error_scale * d_errors[-1]
        self._add(error_scale=_row_dots(d_errors[-1], output - chunk.v), v=-d_product)
        for depth in reversed(range(len(start))):
            d_start[depth].baddbmm_(inputs[depth].mT, d_product)
            d_product = self.d_inputs[depth].baddbmm_(d_product, start[depth].mT)
            if depth:
                sigmoid, slope, upstream = activations[depth - 1]
                # SiLU's second derivative.
                curvature = (sigmoid + slope).addcmul_(sigmoid, slope, value=-2)
                d_product.mul_(slope).addcmul_(d_errors[depth - 1].mul_(upstream), curvature)
        self._add(k=d_product)

    def _recompute_reads(self) -> tuple[list["_LayerRead"], list[Tensor]]:
        """Each layer's read, and each SiLU's input. The last layer's output is not needed."""
        chunk, x = self._chunk, self._chunk.q
        reads, preactivations = [], []
        for depth, layer in enumerate(self._layers):
            dots = torch.bmm(x, layer.inputs.mT)
            scores = dots * chunk.c
            reads.append(_LayerRead(x, dots, scores))
            if depth + 1 < len(self._layers):
                preactivations.append(read_layer(chunk, layer, x, scores))
                x = F.silu(preactivations[-1])
        return reads, preactivations

    def _add_coefficients(
        self, outer: "_OuterProducts", layer: Layer, d_w: Tensor, d_s: Tensor
    ) -> None:
        w, s = layer.weights, layer.momentum
        self._add(
            last_c=_row_dots(outer.right, outer.via_w),
            momentum_c=_row_dots(outer.right, outer.via_s),
        )
        self._add(last_a=_inner(d_w, w), last_b=_inner(d_w, s), momentum_b=_inner(d_s, s))

    def _add(self, **parts: Tensor) -> None:
        for name, part in parts.items():
            self.d_fields[name] = part.add_(self.d_fields[name]) if name in self.d_fields else part


class _LayerRead(NamedTuple):
    """The intermediate values of `read_layer`."""

    x: Float[Tensor, "B C d_in"]
    dots: Float[Tensor, "B C C"]  # of `x` and the layer's inputs
    scores: Float[Tensor, "B C C"]  # `dots * c`


class _OuterProducts(NamedTuple):
    """A layer's updates, transposed if need be so that `right`, which gets scaled, is the smaller factor.

    `via_w` and `via_s` are the other factor's products with `d_w` and `d_s`.
    """

    right: Float[Tensor, "B C o"]
    d_w: Float[Tensor, "B i o"]
    d_s: Float[Tensor, "B i o"]
    via_w: Float[Tensor, "B C o"]
    via_s: Float[Tensor, "B C o"]
    is_transposed: bool

    @classmethod
    def of(cls, layer: Layer, d_w: Tensor, d_s: Tensor) -> Self:
        left, right = layer.inputs, layer.errors
        if is_transposed := left.shape[2] < right.shape[2]:
            left, right, d_w, d_s = right, left, d_w.mT, d_s.mT
        return cls(right, d_w, d_s, torch.bmm(left, d_w), torch.bmm(left, d_s), is_transposed)

    def d_factors(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The gradients of the layer's inputs and errors. This overwrites `via_w`."""
        d_left = torch.bmm(chunk.last_c * self.right, self.d_w.mT)
        d_left.baddbmm_(chunk.momentum_c * self.right, self.d_s.mT)
        d_right = self.via_w.mul_(chunk.last_c).addcmul_(chunk.momentum_c, self.via_s)
        return (d_right, d_left) if self.is_transposed else (d_left, d_right)


def _row_dots(x: Float[Tensor, "B C D"], y: Float[Tensor, "B C D"]) -> Float[Tensor, "B C 1"]:
    return (x * y).sum(2, keepdim=True)


def _inner(x: Float[Tensor, "B i o"], y: Float[Tensor, "B i o"]) -> Float[Tensor, "B 1 1"]:
    """The Frobenius inner product, without a temporary of the weights' size."""
    return torch.bmm(x.reshape(len(x), 1, -1), y.reshape(len(y), 1, -1).mT)
