"""Operators that cannot take every argument in float64, written with calls that work."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity._frameworks.torch_internals import schema_of

_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")


def in_float64(op: Any, args: Sequence[Any]) -> Callable[..., Any]:
    """The operator itself, or its equivalent if it needs one for these arguments."""
    name = getattr(op, "__name__", "")
    if name.partition(".")[0] in _FUSED_OPTIMIZERS and any(x.is_cuda for x in args[0]):
        return partial(_fused_step, op.overloadpacket.default)
    equivalent = _EQUIVALENTS.get(name)
    return equivalent if equivalent and args[0].dtype == torch.float64 else op


def _fused_step(op: Any, *lists: list[Tensor], lr: Tensor | float, **options: Any) -> None:
    """CUDA's kernels take the counts of steps and the scaler's tensors for float32, unchecked."""
    names = (argument.name for argument in schema_of(op).arguments)
    given = dict(zip(names, lists, strict=False))
    if "state_steps" in given:
        given["state_steps"] = [step.float() for step in given["state_steps"]]
    options = {name: x.float() if isinstance(x, Tensor) else x for name, x in options.items()}
    op(*given.values(), lr=float(lr), **options)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """`offs` holds the end of each group, along the axis of whichever operand is a matrix."""
    if bias is not None:
        raise NotImplementedError("grouped_mm with a bias is not implemented for 'Double'")
    if offs is None:
        return a @ b
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    if a.ndim == b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    product = a.new_zeros(a.shape[-2], b.shape[-1])
    for index, group in enumerate(groups):
        if a.ndim == 2:
            product[group] = a[group] @ b[index]
        else:
            product[:, group] = a[index] @ b[:, group]
    return product


def _hardsigmoid_backward(upstream: Tensor, x: Tensor) -> Tensor:
    """torch's own kernel has its 1/6 in float32."""
    return torch.where((x > -3) & (x < 3), upstream / 6, 0)


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "_grouped_mm.default": _grouped_mm,
    "hardsigmoid_backward.default": _hardsigmoid_backward,
}
