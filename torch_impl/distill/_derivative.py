"""Hands the gradients that the sweep finished in the forward pass to autograd."""

from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._shards import VocabularyShard
from torch_impl.distill._sweep import sweep, sweep_op
from torch_impl.distill._targets import Targets
from twinspec.distill import SECOND_DERIVATIVE_ERROR, LossSettings

# Bytes of logits alive at once. Products of fewer rows than this allows run measurably slower.
_CPU_BUDGET = 128 << 20
_ACCELERATOR_BUDGET = 1 << 30


class Plan(NamedTuple):
    """The settings, and this rank's part of a vocabulary that is divided."""

    settings: LossSettings
    shard: VocabularyShard | None


def weighted_sum(
    factors: list[Tensor], weight: Float[Tensor, "N"], targets: Targets, plan: Plan
) -> tuple[Float[Tensor, ""], Float[Tensor, "N"]]:
    """`sum(weight * scores)`, differentiable in `factors` and `weight`, and the detached scores."""
    wanted = [torch.is_grad_enabled() and factor.requires_grad for factor in factors]
    apply: Any = _WeightedSum.apply
    total, scores, *_ = apply(plan, targets, wanted, weight, *factors)
    return total, scores.detach().clone()


def weighted_scores(
    factors: list[Tensor], weight: Float[Tensor, "N"], targets: Targets, plan: Plan
) -> tuple[Float[Tensor, "N"], Float[Tensor, "N"]]:
    """`weight * scores`, differentiable in `factors` and `weight`, and the detached scores."""
    apply: Any = _Scores.apply
    scores = apply(plan, targets, *factors)
    return weight * scores, scores.detach().clone()


class _Scores(torch.autograd.Function):
    """Each position's weight in the gradient is known only in the backward pass, which sweeps again."""

    @staticmethod
    def forward(plan: Plan, targets: Targets, *factors: Tensor) -> Float[Tensor, "N"]:
        unused = torch.zeros_like(targets.label_weight)
        return _sweep(plan, targets, [False] * len(factors), unused, *factors)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.plan, targets, *factors = inputs
        ctx.save_for_backward(*targets, *factors)

    @staticmethod
    def backward(ctx: Any, upstream: Float[Tensor, "N"]) -> Any:
        saved, count = ctx.saved_tensors, len(Targets._fields)
        wanted = list(ctx.needs_input_grad[2:])
        operands: Any = ctx.plan, Targets(*saved[:count]), wanted, upstream, *saved[count:]
        apply: Any = _WeightedSum.apply  # which refuses a second derivative
        grads = iter(apply(*operands)[2:] if torch.is_grad_enabled() else _sweep(*operands)[1:])
        return None, None, *(next(grads) if want else None for want in wanted)


class _WeightedSum(torch.autograd.Function):
    """Returns the sum and, as further outputs, its gradients.

    As outputs they are part of the graph, so an attempt at a second derivative reaches `backward`
    and is refused. Saved as constants, they would yield a silent 0.
    """

    @staticmethod
    def forward(
        plan: Plan,
        targets: Targets,
        wanted: list[bool],
        weight: Float[Tensor, "N"],
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        scores, *grads = _sweep(plan, targets, wanted, weight, *factors)
        return (weight * scores).sum(), scores, *grads

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.wanted = inputs[2]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second_order: Tensor | None) -> Any:
        # The compiler passes zeros for unused outputs, and refuses a double backward by itself.
        if not torch.compiler.is_compiling() and any(grad is not None for grad in second_order):
            raise NotImplementedError(SECOND_DERIVATIVE_ERROR)
        if upstream is None:
            return (None,) * (4 + len(ctx.wanted))
        scores, *grads = ctx.saved_tensors
        saved = iter(grads)
        d_factors = [upstream * next(saved) if want else None for want in ctx.wanted]
        return None, None, None, upstream * scores, *d_factors


def _sweep(
    plan: Plan,
    targets: Targets,
    wanted: list[bool],
    weight: Float[Tensor, "N"],
    *factors: Tensor,
) -> list[Tensor]:
    settings, shard = plan
    chunk_limit = settings.chunk_limit(
        row_bytes=(shard.widest if shard else len(factors[1])) * weight.element_size(),
        budget_bytes=_CPU_BUDGET if weight.device.type == "cpu" else _ACCELERATOR_BUDGET,
    )
    run: Any = sweep_op if torch.compiler.is_compiling() else partial(sweep, shard=shard)
    results: list[Tensor] = run(
        list(factors),
        wanted,
        weight,
        list(targets),
        settings.divergence,
        settings.z_weight,
        settings.temperature,
        settings.label_smoothing,
        settings.logit_scale,
        settings.softcap,
        chunk_limit,
        settings.backend,
    )
    return results
