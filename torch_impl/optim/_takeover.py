"""Reads a plain AdamW, so that `SlabAdamW` can continue its run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from twinspec.optim import Group

_BY_GROUP = ("_lrs", "_last_lr", "lr_lambdas", "_momentums")  # the lists of torch's schedulers
_BY_PHASE = ("_milestones", "_schedule_phases")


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
    plan: Sequence[Group],
    tensors: Sequence[Sequence[Tensor]],
    source: Mapping[Tensor, Any],
    is_scheduled: bool,
) -> dict[str, float]:
    """Returns `lr_scales` of 1 that split off each parameter whose settings differ from its group's."""
    names = []  # a scheduler may treat groups differently that are equal now
    for group, params in zip(plan, tensors, strict=True):
        settings = [id(source[p]) if is_scheduled else settings_of(source[p]) for p in params]
        usual = max(settings, key=settings.count)
        names += [
            name for name, own in zip(group.param_names, settings, strict=True) if own != usual
        ]
    return dict.fromkeys(names, 1.0)


def move_scheduler(scheduler: Any, old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Points a scheduler at `new`, and rearranges its lists that have an entry for each group."""
    if scheduler.optimizer is not old:
        raise ValueError("scheduler belongs to another optimizer than adamw")
    index = {param: i for i, group in enumerate(old.param_groups) for param in group["params"]}
    sources = [index[group["params"][0]] for group in new.param_groups]
    lists = {name: x for name, x in vars(scheduler).items() if isinstance(x, list | tuple)}
    for part in lists.pop("_schedulers", ()):
        move_scheduler(part, old, new)
    for name, values in lists.items():
        if name.endswith(_BY_GROUP):
            setattr(scheduler, name, [values[source] for source in sources])
        elif len(values) == len(old.param_groups) and name not in _BY_PHASE:
            raise ValueError(
                f"cannot tell whether the scheduler's {name} has an entry for each group, and the groups "
                "change; use a scheduler of torch, such as LambdaLR"
            )
    scheduler.optimizer = new


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Includes what torch's schedulers have added, such as `initial_lr`."""
    added = [name for name in group if name.endswith(("_lr", "_momentum"))]
    numbers = {name: float(group[name]) for name in ("lr", "weight_decay", "eps", *added)}
    return numbers | {"betas": tuple(map(float, group["betas"]))}
