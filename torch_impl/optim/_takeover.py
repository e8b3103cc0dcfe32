"""Reads a plain AdamW, so that `SlabAdamW` can continue its run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinspec.optim import Group


def groups_by_parameter(adamw: torch.optim.Optimizer) -> dict[Tensor, dict[str, Any]]:
    """Raises unless its update is the one that `SlabAdamW` makes."""
    if not isinstance(adamw, torch.optim.Adam | torch.optim.AdamW):
        raise TypeError(f"adamw is a {type(adamw).__name__}; pass a torch.optim.AdamW")
    for group in adamw.param_groups:
        if unsupported := [option for option in ("amsgrad", "maximize") if group[option]]:
            raise ValueError(f"adamw has {unsupported[0]}=True, which SlabAdamW lacks")
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            raise ValueError("adamw adds its weight decay to the gradient, which AdamW does not")
    return {param: group for group in adamw.param_groups for param in group["params"]}


def splitting_scales(
    plan: Sequence[Group], tensors: Sequence[Sequence[Tensor]], source: Mapping[Tensor, Any]
) -> dict[str, float]:
    """Returns `lr_scales` of 1 that split off each parameter whose settings differ from its group's."""
    names = []
    for group, params in zip(plan, tensors, strict=True):
        settings = [settings_of(source[param]) for param in params]
        usual = max(settings, key=settings.count)
        names += [
            name for name, own in zip(group.param_names, settings, strict=True) if own != usual
        ]
    return dict.fromkeys(names, 1.0)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Includes what torch's schedulers have added, such as `initial_lr`."""
    added = [name for name in group if name.endswith(("_lr", "_momentum"))]
    numbers = {name: float(group[name]) for name in ("lr", "weight_decay", "eps", *added)}
    return numbers | {"betas": tuple(map(float, group["betas"]))}
