"""Passes the gradients that the sweep computed in the forward pass to autograd."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._chunk import Plan
from torch_impl.distill._operator import flat_sweep
from torch_impl.distill._sweep import Product, flatten
from torch_impl.distill._targets import Targets
from twinspec.distill import SECOND_DERIVATIVE_ERROR


def weighted_sum(
    products: tuple[Product[Tensor], ...], weight: Float[Tensor, "N"], targets: Targets, plan: Plan
) -> tuple[Float[Tensor, ""], Float[Tensor, "N 3"]]:
    """Returns `sum(weight * scores)`, differentiable in `products` and `weight`, and their parts."""
    factors = flatten(products)
    needs_grad = [torch.is_grad_enabled() and factor.requires_grad for factor in factors]
    apply: Any = _WeightedSum.apply
    total, parts, *_ = apply(weight, targets, needs_grad, plan, *factors)
    return total, parts.detach().clone()


class _WeightedSum(torch.autograd.Function):
    """Returns the sum and the scores' parts, followed by the sum's gradients.

    As outputs the gradients are part of the graph, so an attempt at a second derivative reaches
    `backward` and raises. Saved as constants, they would silently yield 0.
    """

    @staticmethod
    def forward(
        weight: Float[Tensor, "N"],
        targets: Targets,
        needs_grad: list[bool],
        plan: Plan,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        parts, *grads = flat_sweep(factors, weight, targets, needs_grad, plan)
        return (weight * parts.sum(-1)).sum(), parts, *grads

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.needs_grad = inputs[2]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second_order: Tensor | None) -> Any:
        # The compiler passes zeros for unused outputs, and refuses a double backward by itself.
        if not torch.compiler.is_compiling() and any(grad is not None for grad in second_order):
            raise NotImplementedError(SECOND_DERIVATIVE_ERROR)
        if upstream is None:
            return (None,) * (4 + len(ctx.needs_grad))
        parts, *saved = ctx.saved_tensors
        grads = iter(saved)
        d_factors = [upstream * next(grads) if needed else None for needed in ctx.needs_grad]
        return upstream * parts.sum(-1), None, None, None, *d_factors


def weighted_scores(
    products: tuple[Product[Tensor], ...], weight: Float[Tensor, "N"], targets: Targets, plan: Plan
) -> tuple[Float[Tensor, "N"], Float[Tensor, "N 3"]]:
    """Returns `weight * scores`, differentiable in `products` and `weight`, and their parts."""
    apply: Any = _Scores.apply
    scores, parts = apply(targets, plan, *flatten(products))
    return weight * scores, parts.detach().clone()


class _Scores(torch.autograd.Function):
    """Each position's weight in the gradient is known only in the backward pass, which sweeps again."""

    @staticmethod
    def forward(targets: Targets, plan: Plan, *factors: Tensor) -> tuple[Tensor, Tensor]:
        unused = torch.zeros_like(targets.label_weight)
        (parts,) = flat_sweep(factors, unused, targets, [False] * len(factors), plan)
        return parts.sum(-1), parts

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        targets, ctx.plan, *factors = inputs
        ctx.save_for_backward(*targets, *factors)

    @staticmethod
    def backward(ctx: Any, upstream: Float[Tensor, "N"], _: Tensor) -> Any:
        saved, count = ctx.saved_tensors, len(Targets._fields)
        targets, factors = Targets(*saved[:count]), saved[count:]
        needs_grad = list(ctx.needs_input_grad[2:])
        if torch.is_grad_enabled():
            apply: Any = _WeightedSum.apply  # It raises on a second derivative.
            grads = iter(apply(upstream, targets, needs_grad, ctx.plan, *factors)[2:])
        else:
            grads = iter(flat_sweep(factors, upstream, targets, needs_grad, ctx.plan)[1:])
        return None, None, *(next(grads) if needed else None for needed in needs_grad)
