"""A model's parameters, sorted into slab groups."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from twinspec.optim import AUTO_RULES, LR, WEIGHT_DECAY, Group, GroupRules, plain_name, plan_groups

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def build_groups(
    model: Model,
    lr: float = LR,
    weight_decay: float = WEIGHT_DECAY,
    *,
    rules: GroupRules = AUTO_RULES,
    lr_scales: Mapping[str, float] | None = None,
) -> list[dict[str, Any]]:
    """Builds `slab/role` parameter groups for any torch optimizer.

    Args:
        model: A module, or its named parameters. Those with `requires_grad=False` are left out.
        lr: The base learning rate.
        weight_decay: The weight decay. The roles in `rules.no_decay` get none.
        rules: The rules that assign each parameter a slab and a role.
        lr_scales: Learning rate factors, keyed by role, slab, stack, group, or dotted prefix of
            parameter names. Any other key is a pattern, as in `Rule`. All that match a parameter are
            multiplied.

    Returns:
        For each group, a dictionary of `name`, `params`, `param_names`, `weight_decay`, `lr_scale` and
        `lr`. The scale is already multiplied into `lr`.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import build_groups
        >>> layer = torch.nn.TransformerEncoderLayer(8, 2)
        >>> optimizer = torch.optim.SGD(build_groups(layer, lr=0.1, lr_scales={"attn": 0.5}))
        >>> for group in optimizer.param_groups:
        ...     print(group["name"], group["lr"], group["weight_decay"])
        shared/attn 0.05 0.1
        shared/mlp 0.1 0.1
        shared/norm 0.1 0.0
        shared/bias 0.1 0.0
    """
    plan, tensors = group_parameters(model, rules, lr_scales=lr_scales)
    return [
        param_group(group, params, weight_decay) | {"lr": lr * group.lr_scale}
        for group, params in zip(plan, tensors, strict=True)
    ]


def param_group(group: Group, params: list[Tensor], weight_decay: float) -> dict[str, Any]:
    return {
        "name": group.name,
        "params": params,
        "param_names": list(group.param_names),
        "weight_decay": weight_decay if group.decays else 0.0,
        "lr_scale": group.lr_scale,
    }


def named_tensors(model: Model) -> list[Any]:
    if isinstance(model, nn.Module):
        return list(model.named_parameters(remove_duplicate=False))
    return list(model.items() if isinstance(model, Mapping) else model)


def group_parameters(
    model: Model, rules: GroupRules, **keys: Any
) -> tuple[tuple[Group, ...], list[list[Tensor]]]:
    """The plan, and each group's tensors. A tied parameter goes by its first name."""
    tensors: dict[str, Tensor] = {}
    all_names: dict[int, list[str]] = {}
    for item in named_tensors(model):
        if not (isinstance(item, tuple) and isinstance(item[0], str)):
            raise TypeError("groups are made from names; pass the model, or its named_parameters()")
        name, tensor = plain_name(item[0]), item[1]
        if tensor.is_complex():
            raise TypeError(f"{name} is complex; store it as real numbers with torch.view_as_real")
        all_names.setdefault(id(tensor), []).append(name)
        if tensors.setdefault(all_names[id(tensor)][0], tensor) is not tensor:
            raise ValueError(
                f"two parameters are both called {name!r} once wrappers' prefixes are removed"
            )
    plan = plan_groups(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()},
        rules,
        frozen={name for name, tensor in tensors.items() if not tensor.requires_grad},
        aliases={first: others for first, *others in all_names.values()},
        **keys,
    )
    return plan, [[tensors[name] for name in group.param_names] for group in plan]
