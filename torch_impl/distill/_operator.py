"""The sweep on flat lists of tensors, as `autograd.Function` and `torch.compile` require.

The loop's length depends on the mask, so `torch.compile` is given it as one opaque operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.distill._chunk import Plan
from torch_impl.distill._sweep import chunk_limit, flatten, sweep, unflatten
from torch_impl.distill._targets import Targets
from twinspec.distill import LossSettings


def flat_sweep(
    factors: Sequence[Tensor],
    weight: Float[Tensor, "N"],
    targets: Targets,
    needs_grad: list[bool],
    plan: Plan,
) -> list[Tensor]:
    """Returns the scores' parts, followed by the gradient of each factor that needs one."""
    products, settings = unflatten(factors), plan.settings
    if not torch.compiler.is_compiling():
        scores, grads = sweep(products, weight, targets, unflatten(needs_grad), plan)
        return [scores, *(grad for grad in flatten(grads) if grad is not None)]
    results: list[Tensor] = _sweep_op(
        list(factors),
        needs_grad,
        weight,
        list(targets),
        settings.divergence,
        settings.z_weight,
        settings.temperature,
        settings.label_smoothing,
        settings.logit_scale,
        settings.softcap,
        chunk_limit(products, weight, plan),
        settings.backend,
    )
    return results


@torch.library.custom_op(
    "gradtwin::bucket_sweep",
    mutates_args=(),
    schema="(Tensor[] factors, bool[] wanted, Tensor weight, Tensor[] targets, str divergence, "
    "float z_weight, float temperature, float label_smoothing, float logit_scale, "
    "float? softcap, SymInt chunk_limit, str backend) -> Tensor[]",
)
def _sweep_op(
    factors: list[Tensor],
    wanted: list[bool],
    weight: Float[Tensor, "N"],
    targets: list[Tensor],
    divergence: Any,
    z_weight: float,
    temperature: float,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    chunk_limit: int,
    backend: Any,
) -> list[Tensor]:
    settings = LossSettings(
        divergence=divergence,
        fallback_weight=0.0,  # This and `ce_weight` are already part of the targets.
        ce_weight=0.0,
        z_weight=z_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        chunk_size=chunk_limit,
        backend=backend,
        temperature=temperature,
        label_smoothing=label_smoothing,
    )
    plan = Plan(settings, has_labels=True, shard=None)
    scores, grads = sweep(unflatten(factors), weight, Targets(*targets), unflatten(wanted), plan)
    return [scores, *(grad for grad in flatten(grads) if grad is not None)]


@_sweep_op.register_fake
def _sweep_shapes(
    factors: list[Tensor], wanted: list[bool], weight: Float[Tensor, "N"], *_: object
) -> list[Tensor]:
    shapes = [factor.shape for factor, needed in zip(factors, wanted, strict=True) if needed]
    return [weight.new_zeros(weight.shape[0], 3), *(weight.new_empty(shape) for shape in shapes)]
