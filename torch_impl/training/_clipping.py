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

from torch_impl._sums import sum_of_squares
from torch_impl.optim._shards import local, spread
from twinspec.checks import check_number


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Float[Tensor, ""]:
    """Torch's function of this name, also where tensor parallelism splits only some parameters.

    Every rank must call it. It returns the whole gradient's 2-norm before clipping.

    Example:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> x.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([x], 1.0), x.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    if max_norm != math.inf:  # which only measures
        check_number("max_norm", max_norm)
    by_layout: dict[Any, list[Any]] = defaultdict(list)
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if isinstance(param.grad, DTensor):
            by_layout[param.grad.device_mesh, param.grad.placements].append(param)
        elif param.grad is not None:
            by_layout[None].append(param)
    squares = [_sum_of_squares([param.grad for param in alike]) for alike in by_layout.values()]
    total = (
        torch.stack([x.to(squares[0].device) for x in squares] or [torch.zeros(())]).sum().sqrt()
    )
    for alike in by_layout.values():
        clip_grads_with_norm_(alike, max_norm, total)
    return total


def _sum_of_squares(grads: list[Any]) -> Float[Tensor, ""]:
    """Over all ranks' parts of gradients that have one layout."""
    if isinstance(grads[0], DTensor) and any(how.is_partial() for how in grads[0].placements):
        grads = [grad.full_tensor() for grad in grads]
    parts = [local(grad) for grad in grads]
    wide = (part.flatten().to(torch.promote_types(part.dtype, torch.float32)) for part in parts)
    total = torch.stack(
        [sum_of_squares(flat.contiguous()).to(parts[0].device) for flat in wide]
    ).sum()
    for group in spread(grads[0]):
        torch.distributed.all_reduce(total, group=group)
    return total
