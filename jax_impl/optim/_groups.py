"""A pytree's parameters, sorted into slab groups."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, keystr

from twinspec.optim import AUTO_RULES, LR, WEIGHT_DECAY, Group, GroupRules, plain_name, plan_groups


def build_groups(
    params: Any,
    lr: float = LR,
    weight_decay: float = WEIGHT_DECAY,
    *,
    rules: GroupRules = AUTO_RULES,
    lr_scales: Mapping[str, float] | None = None,
) -> tuple[dict[str, dict[str, Any]], Any]:
    """Builds `slab/role` groups for any optax optimizer, in the form that `optax.partition` needs.

    Args:
        params: The parameters, of which only the key paths and shapes are used.
        lr: The base learning rate.
        weight_decay: The weight decay. The roles in `rules.no_decay` get none.
        rules: The rules that assign each parameter a slab and a role.
        lr_scales: Learning rate factors, keyed by role, slab, stack, group, or dotted prefix of
            parameter names. Any other key is a pattern, as in `Rule`. All that match a parameter are
            multiplied.

    Returns:
        The groups and the labels. The groups map each name to a dictionary of `param_names`,
        `weight_decay`, `lr_scale` and `lr`, with the scale already multiplied into `lr`. The labels are
        a pytree like `params`, with each parameter's group name.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from jax_impl.optim import build_groups
        >>> params = {"attn": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}}
        >>> groups, labels = build_groups(params, lr=0.1, lr_scales={"attn": 0.5})
        >>> labels
        {'attn': {'bias': 'shared/bias', 'kernel': 'shared/attn'}}
        >>> groups["shared/attn"]["lr"]
        0.05
        >>> tx = optax.partition({name: optax.sgd(g["lr"]) for name, g in groups.items()}, labels)
    """
    plan = group_parameters(params, rules, lr_scales=lr_scales)
    settings = {
        group.name: {
            "param_names": list(group.param_names),
            "weight_decay": weight_decay if group.decays else 0.0,
            "lr_scale": group.lr_scale,
            "lr": lr * group.lr_scale,
        }
        for group in plan
    }
    return settings, with_leaves(params, {name: g.name for g in plan for name in g.param_names})


def group_parameters(params: Any, rules: GroupRules, **keys: Any) -> tuple[Group, ...]:
    if isinstance(params, float | int) or inspect.isfunction(params):
        raise TypeError(
            "the first argument is the parameters, and the learning rate comes after them"
        )
    leaves = named_leaves(params)
    for name, leaf in leaves.items():
        if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise TypeError(
                f"{name} is not an array of real floats; pass the parameters alone, such as "
                "nnx.state(model, nnx.Param) or eqx.filter(model, eqx.is_inexact_array)"
            )
    return plan_groups({name: leaf.shape for name, leaf in leaves.items()}, rules, **keys)


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by dotted name. None is no leaf."""
    found: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in found:
            raise ValueError(f"two parameters are both called {name!r}")
        found[name] = leaf
    return found


def masked_names(tree: Any) -> set[str]:
    """The names of the leaves and subtrees that `optax.partition` or `optax.masked` has hidden."""
    found = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, optax.MaskedNode))
    return {_name(path) for path, leaf in found if isinstance(leaf, optax.MaskedNode)}


def with_leaves(tree: Any, leaves: Mapping[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda path, _: leaves[_name(path)], tree)


def _name(path: tuple[Any, ...]) -> str:
    boxed = bool(path) and path[-1] == GetAttrKey("value")  # in an nnx.Param or linen.Partitioned
    return plain_name(keystr(path[:-1] if boxed else path, simple=True, separator="."))
