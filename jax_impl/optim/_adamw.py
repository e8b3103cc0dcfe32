"""AdamW over slab groups, as an optax transformation."""

import traceback
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool

from jax_impl.optim._groups import group_parameters, masked_names, named_leaves, with_leaves
from jax_impl.optim._state import SlabAdamWState, shapes_by_group, wide_moments
from twinspec.optim import (
    AUTO_RULES,
    BETAS,
    EPS,
    LR,
    WEIGHT_DECAY,
    Group,
    GroupRules,
    check_adam_settings,
    check_same_groups,
    describe_groups,
    prefixes,
    suggestion,
)


class SlabTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optax transformation that also knows its groups."""

    plan: tuple[Group, ...]
    weight_decays: list[float]

    def describe(self) -> str:
        """A table of the groups, with the decay of step 0."""
        return describe_groups(self.plan, self.weight_decays)


def slab_adamw(
    params: Any,
    lr: float | optax.Schedule = LR,
    weight_decay: float | optax.Schedule = WEIGHT_DECAY,
    betas: tuple[float, float] = BETAS,
    eps: float = EPS,
    rules: GroupRules = AUTO_RULES,
    lr_scales: Mapping[str, float] | None = None,
    warmup: Mapping[str, int] | None = None,
    *,
    freeze: Mapping[str, int | None] | None = None,
) -> SlabTransformation:
    """AdamW (Loshchilov and Hutter, 2019) with a rate and a decay for each `slab/role`.

    At step `t`, counted from 0, a group's rate is `lr(t) * lr_scale * min(1, (t + 1) / warmup)`.
    The arguments are those of `torch_impl.optim.SlabAdamW`; `params` is read for names and shapes.
    `lr` and `weight_decay` may be schedules. Inside `optax.partition` it steps its own part alone.

    Unlike `optax.adamw`, each parameter counts its own steps, as in torch. One that has no gradient
    is left alone: make its leaf None or, if that is decided under `jit`, pass
    `update(..., has_grad={name: flag})`. `optax.MultiSteps` hands on only the last flag, so under it
    a parameter also moves if its accumulated gradient is not zero.

    Example:
        >>> params = {"attn": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}}
        >>> tx = slab_adamw(params, lr=1e-3, lr_scales={"bias": 2})
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> f"{updates['attn']['bias'][0]:.3f}"
        '-0.002'
    """
    check_adam_settings(lr, weight_decay, betas, eps)
    plan = group_parameters(params, rules, lr_scales=lr_scales, warmup=warmup, freeze=freeze)
    adam = optax.scale_by_adam(*betas, eps)
    shapes = {name: leaf.shape for name, leaf in named_leaves(params).items()}

    def members(leaves: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
        """The shapes of those that are there, by group."""
        found = {g.name: {x: shapes[x] for x in g.param_names if x in leaves} for g in plan}
        return {group: names for group, names in found.items() if names}

    def checked(params: Any) -> dict[str, Array]:
        if params is None:
            raise ValueError(
                "params is None; weight decay needs them: update(grads, state, params)"
            )
        leaves, masked = named_leaves(params), masked_names(params)
        if not (leaves or masked):
            raise ValueError(
                "params has no arrays. If it is the stand-in of optax.tree_map_params: slab_adamw "
                "keeps its moments by group and name, so map over state.moments instead"
            )
        shown = {name for name in shapes if not masked or masked.isdisjoint(("", *prefixes(name)))}
        if strays := sorted(leaves.keys() ^ shown):
            raise ValueError(
                f"params differ from those that slab_adamw was built for, first at {strays[0]!r}; "
                "pass the same tree to slab_adamw, init and update"
            )
        return leaves

    def init(params: Any) -> SlabAdamWState:
        leaves = checked(params)
        moments = {
            group: {name: wide_moments(adam.init(leaves[name])) for name in names}
            for group, names in members(leaves).items()
        }
        return SlabAdamWState(jnp.zeros((), jnp.int32), moments)

    def update(
        grads: Any,
        state: SlabAdamWState,
        params: Any = None,
        *,
        has_grad: Mapping[str, Bool[ArrayLike, ""]] | None = None,
        **_: Any,
    ) -> tuple[Any, SlabAdamWState]:
        weights = checked(params)
        gradients = named_leaves(grads)
        flags = named_leaves(has_grad)
        check_same_groups(members(weights), shapes_by_group(state))
        if strays := (gradients.keys() - weights.keys()) | (flags.keys() - shapes.keys()):
            name = min(strays)
            raise ValueError(
                f"grads or has_grad names {name!r}, which is no parameter{suggestion(name, weights)}"
            )
        if len(jax.tree.leaves(grads, _is_none)) < len(weights):
            missing = min(weights.keys() - gradients.keys())
            raise ValueError(
                f"grads lacks parameters, such as {missing!r}; give None for each that has no gradient"
            )
        if flags and _is_under_multi_steps():
            flags = {
                name: jnp.logical_or(flag, jnp.any(gradients[name] != 0))
                for name, flag in flags.items()
                if name in gradients
            }
        step = state.step.astype(int)  # under x64, an int32 would make the schedule float32
        base_rate, base_decay = _at(lr, step), _at(weight_decay, step)
        updates = {name: jnp.zeros_like(weight) for name, weight in weights.items()}
        moments = {name: dict(group) for name, group in state.moments.items()}
        for group in plan:
            rate, decay = base_rate * group.lr_scale, base_decay if group.decays else 0.0
            if group.warmup:
                rate *= jnp.minimum(step + 1, group.warmup) / group.warmup
            for name, thaw_step in zip(group.param_names, group.thaw_steps, strict=True):
                if name not in gradients:
                    continue
                old = wide_moments(moments[group.name][name])
                moved = _adamw_step(adam, gradients[name], old, weights[name], rate, decay)
                if thaw_step or name in flags:
                    moves = jnp.logical_and(step >= thaw_step, flags.get(name, True))
                    moved = optax.tree.where(moves, moved, (jnp.zeros_like(moved[0]), old))
                updates[name], moments[group.name][name] = moved
        return with_leaves(params, updates), SlabAdamWState(
            optax.safe_increment(state.step), moments
        )

    transformation = SlabTransformation(init, update)
    transformation.plan = plan
    transformation.weight_decays = [_at(weight_decay, 0) if g.decays else 0.0 for g in plan]
    return transformation


def _at(setting: Any, step: Any) -> Any:
    return setting(step) if callable(setting) else setting


def _is_under_multi_steps() -> bool:
    """Nothing that optax passes to an inner transformation says so."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(isinstance(frame.f_locals.get("self"), optax.MultiSteps) for frame in frames)


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _adamw_step(
    adam: Any, grad: Array, moments: Any, weight: Array, rate: Any, decay: Any
) -> tuple[Array, Any]:
    """In the moments' dtype. The update has that of the weight."""
    wide = moments.mu.dtype
    with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an integer count
        direction, stepped = adam.update(jnp.asarray(grad, wide), moments)
    update = -jnp.asarray(rate, wide) * (direction + jnp.asarray(decay, wide) * weight.astype(wide))
    return update.astype(weight.dtype), stepped
