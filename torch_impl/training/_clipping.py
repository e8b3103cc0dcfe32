"""Clips gradients that may lie on different meshes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_

from torch_impl._sums import sum_of_squares, wide_dtype
from torch_impl.optim._shards import local, spread
from twinspec.checks import check_number


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Float[Tensor, ""]:
    """Clip gradients in place by their global 2-norm, on any mesh.

    Unlike `torch.nn.utils.clip_grad_norm_`, it also works where tensor parallelism shards only
    some of the parameters. Every rank must call it.

        grad = grad * min(1, max_norm / (norm + 1e-6))

    Args:
        parameters: The parameters. Those without a gradient are skipped.
        max_norm: The largest norm to allow. Infinity measures the norm and clips nothing.

    Returns:
        The norm of the whole gradient before clipping, as a scalar in float32 or higher precision.

    Examples:
        >>> import torch
        >>> from torch_impl.training import clip_grad_norm_
        >>> x = torch.zeros(2, requires_grad=True)
        >>> x.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([x], 1.0), x.grad
        (tensor(5.), tensor([0.6000, 0.8000]))

    References:
        Pascanu et al., [On the difficulty of training Recurrent Neural
        Networks](https://arxiv.org/abs/1211.5063), 2013
    """
    if max_norm != math.inf:  # infinity measures the norm and clips nothing
        check_number("max_norm", max_norm)
    by_layout: dict[Any, list[Any]] = defaultdict(list)
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if isinstance(param.grad, DTensor):
            by_layout[param.grad.device_mesh, param.grad.placements].append(param)
        elif param.grad is not None:
            by_layout[None].append(param)
    squares = [_sum_of_squares([param.grad for param in params]) for params in by_layout.values()]
    total = (
        torch.stack([x.to(squares[0].device) for x in squares] or [torch.zeros(())]).sum().sqrt()
    )
    for params in by_layout.values():
        clip_grads_with_norm_(params, max_norm, total)
    return total


def _sum_of_squares(grads: list[Any]) -> Float[Tensor, ""]:
    """Sum over all ranks' shards of gradients that have the same placements."""
    if isinstance(grads[0], DTensor) and any(x.is_partial() for x in grads[0].placements):
        grads = [grad.full_tensor() for grad in grads]
    shards = [local(grad) for grad in grads]
    upcast = (shard.flatten().to(wide_dtype(shard.dtype)) for shard in shards)
    total = torch.stack(
        [sum_of_squares(flat.contiguous()).to(shards[0].device) for flat in upcast]
    ).sum()
    for group in spread(grads[0]):
        torch.distributed.all_reduce(total, group=group)
    return total
