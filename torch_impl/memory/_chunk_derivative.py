"""The backward pass of one chunk, by hand. `d_x` is the outer loss's gradient in `x`."""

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
        self._d_inputs: list[Tensor] = []
        self._d_errors: list[Tensor] = []
        self._d_fields: dict[str, Tensor] = {}

    def write(self, d_weights: Weights, d_momentum: Weights) -> None:
        """Turns the gradients in the next `W` and `S` into those in this chunk's."""
        chunk = self._chunk
        for (keys, errors, w, s), d_w, d_s in zip(self._layers, d_weights, d_momentum, strict=True):
            d_keys, d_errors, d_last, d_moving = _through_outer_products(
                chunk, keys, errors, d_w, d_s
            )
            self._d_inputs.append(d_keys)
            self._d_errors.append(d_errors)
            self._add(last_c=d_last, momentum_c=d_moving)
            self._add(last_a=_inner(d_w, w), last_b=_inner(d_w, s), momentum_b=_inner(d_s, s))
            d_s.mul_(chunk.momentum_b).addcmul_(chunk.last_b, d_w)
            d_w.mul_(chunk.last_a)

    def read(self, d_y: Float[Tensor, "B C Dv"], d_weights: Weights, d_momentum: Weights) -> None:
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
            self._d_errors[depth].baddbmm_(shares.mT, d_y)
            self._d_inputs[depth].baddbmm_(d_overlaps.mT, x)
            add_outer_(d_weights[depth], chunk.a, x, d_y)
            add_outer_(d_momentum[depth], chunk.b, x, d_y)
            by_w, by_s = torch.bmm(d_y, w.mT), torch.bmm(d_y, s.mT)
            self._add(a=_rowwise(x, by_w), b=_rowwise(x, by_s), c=d_shares.mul_(overlaps))
            d_x = by_w.mul_(chunk.a).addcmul_(chunk.b, by_s).baddbmm_(d_overlaps, keys)
            d_y = torch.ops.aten.silu_backward(d_x, products[depth - 1]) if depth else d_x
        self._add(q=d_y)

    def updates(self, start: Weights, d_start: Weights) -> Chunk:
        """Differentiates the inner gradient, which was taken at `start`. Returns all that was gathered."""
        chunk, (inputs, errors, output, hidden) = self._chunk, self._updates
        d_errors = self._d_errors
        for depth, (_, slope, _) in enumerate(hidden, 1):
            d_behind = d_errors[depth - 1] * slope
            d_errors[depth].baddbmm_(d_behind, start[depth])
            d_start[depth].baddbmm_(d_behind.mT, errors[depth])
        d_product = chunk.rate * d_errors[-1]
        self._add(rate=_rowwise(d_errors[-1], output - chunk.v), v=-d_product)
        for depth in reversed(range(len(start))):
            d_start[depth].baddbmm_(inputs[depth].mT, d_product)
            d_product = self._d_inputs[depth].baddbmm_(d_product, start[depth].mT)
            if depth:
                sigmoid, slope, behind = hidden[depth - 1]
                curvature = (sigmoid + slope).addcmul_(sigmoid, slope, value=-2)  # of SiLU
                d_product.mul_(slope).addcmul_(d_errors[depth - 1].mul_(behind), curvature)
        return Chunk(k=d_product, **self._d_fields)

    def _add(self, **parts: Tensor) -> None:
        for name, part in parts.items():
            self._d_fields[name] = (
                part.add_(self._d_fields[name]) if name in self._d_fields else part
            )


def _through_outer_products(
    chunk: Chunk,
    left: Float[Tensor, "B C i"],
    right: Float[Tensor, "B C o"],
    d_w: Float[Tensor, "B i o"],
    d_s: Float[Tensor, "B i o"],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients in both factors, in `last_c` and in `momentum_c`."""
    if left.shape[2] < right.shape[2]:  # scale the narrower side
        d_right, d_left, d_last, d_moving = _through_outer_products(
            chunk, right, left, d_w.mT, d_s.mT
        )
        return d_left, d_right, d_last, d_moving
    by_w, by_s = torch.bmm(left, d_w), torch.bmm(left, d_s)
    d_last, d_moving = _rowwise(right, by_w), _rowwise(right, by_s)
    d_left = torch.bmm(chunk.last_c * right, d_w.mT).baddbmm_(chunk.momentum_c * right, d_s.mT)
    return d_left, by_w.mul_(chunk.last_c).addcmul_(chunk.momentum_c, by_s), d_last, d_moving


def _rowwise(x: Float[Tensor, "B C D"], y: Float[Tensor, "B C D"]) -> Float[Tensor, "B C 1"]:
    return (x * y).sum(2, keepdim=True)


def _inner(x: Float[Tensor, "B i o"], y: Float[Tensor, "B i o"]) -> Float[Tensor, "B 1 1"]:
    """With no temporary of the weights' size."""
    return torch.bmm(x.reshape(len(x), 1, -1), y.reshape(len(y), 1, -1).mT)
