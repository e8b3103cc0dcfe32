"""AdamW over slab groups, as an optax transformation."""

import traceback
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool

from jax_impl.optim._groups import group_parameters, masked_names, named_leaves, with_leaves
from jax_impl.optim._state import SlabAdamWState, shapes_by_group, upcast_moments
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
    """The optax transformation that `slab_adamw` returns, which also holds its groups.

    Attributes:
        init: `init(params)` returns a `SlabAdamWState`.
        update: `update(grads, state, params, *, has_grad=None)` returns the updates and the next state.
            A parameter is skipped if its leaf of `grads` is None, or if `has_grad` maps its dotted name
            to a false flag, which may be traced. `optax.MultiSteps` passes on only the last flags, so
            under it a parameter is also updated if its accumulated gradient is not zero.
        plan: The groups, for `step_stats`.
        weight_decays: Each group's weight decay at step 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.optim import slab_adamw
        >>> params = {"attn": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}}
        >>> tx = slab_adamw(params, warmup={"shared/attn": 100}, freeze={"bias": 50})
        >>> print(tx.describe())
        group        tensors  elements  lr scale  decay  warm-up  thaws at
        shared/attn        1         4         1    0.1      100         -
        shared/bias        1         2         1      0        -        50
    """

    plan: tuple[Group, ...]
    weight_decays: list[float]

    def describe(self) -> str:
        """Describes the groups, with the weight decay of step 0.

        Returns:
            A text table of each group's size, learning rate scale, weight decay, warm-up, and the steps
            at which its frozen parameters start to train.
        """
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
    """AdamW with a learning rate and a weight decay for each `slab/role` group, for optax.

    A slab is one repeated block of the model, such as a transformer layer, and a role is one kind of
    parameter in it. At step `t`, counted from 0, the `n`-th update of a parameter `p` with gradient `g` is:

        lr_t = lr(t) * lr_scale * min(1, (t + 1) / warmup)
        m    = beta1 * m + (1 - beta1) * g
        v    = beta2 * v + (1 - beta2) * g**2
        u    = m / (1 - beta1**n) / (sqrt(v / (1 - beta2**n)) + eps)
        p    = p - lr_t * (u + weight_decay * p)

    Unlike in `optax.adamw`, each parameter counts its own updates, and one without a gradient is
    skipped. The moments are at least float32. Inside `optax.partition` or `optax.masked`, build it from
    the whole pytree; it then updates only its own part.

    Args:
        params: The parameters, of which only the key paths and shapes are used.
        lr: The base learning rate, or a schedule.
        weight_decay: The decoupled weight decay, or a schedule. The roles in `rules.no_decay` get none.
        betas: The decay rates of the first and second moments.
        eps: The constant in the denominator.
        rules: The rules that assign each parameter a slab and a role.
        lr_scales: Learning rate factors, keyed by role, slab, stack, group, or dotted prefix of
            parameter names. Any other key is a pattern, as in `Rule`. All that match a parameter are
            multiplied.
        warmup: Numbers of linear warm-up steps, with the same keys. The longest that matches is used.
        freeze: For each pattern, as in `Rule`, the number of steps for which the matching parameters
            are not updated, or None for all steps. The longest that matches is used.

    Returns:
        The transformation, with its groups as `plan`. Its `update` needs the parameters.

    Raises:
        ValueError: If a key or a pattern matches no parameter, or if every parameter is frozen.

    Examples:
        Adam's first step moves each weight by its learning rate.

        >>> import jax, jax.numpy as jnp
        >>> from jax_impl.optim import slab_adamw
        >>> params = {"layers": [{"attn": jnp.ones((2, 2))}, {"attn": jnp.ones((2, 2))}]}
        >>> tx = slab_adamw(params, lr=0.1, weight_decay=0.0, lr_scales={"slab1": 0.5})
        >>> grads = jax.tree.map(jnp.ones_like, params)
        >>> updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
        >>> [round(float(layer["attn"][0, 0]), 4) for layer in updates["layers"]]
        [-0.1, -0.05]

    References:
        Loshchilov and Hutter, [Decoupled Weight Decay Regularization](https://arxiv.org/abs/1711.05101),
        2019
    """
    check_adam_settings(lr, weight_decay, betas, eps)
    plan = group_parameters(params, rules, lr_scales=lr_scales, warmup=warmup, freeze=freeze)
    adam = optax.scale_by_adam(*betas, eps)
    shapes = {name: leaf.shape for name, leaf in named_leaves(params).items()}

    def members(leaves: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
        """The shapes of the parameters in `leaves`, by group."""
        found = {
            g.name: {x: tuple(leaves[x].shape) for x in g.param_names if x in leaves} for g in plan
        }
        return {group: names for group, names in found.items() if names}

    def checked(params: Any) -> dict[str, Array]:
        if params is None:
            raise ValueError(
                "params is None; weight decay needs them: update(grads, state, params)"
            )
        leaves, masked = named_leaves(params), masked_names(params)
        if not (leaves or masked):
            raise ValueError(
                "params has no arrays. If it is the placeholder of optax.tree_map_params: slab_adamw "
                "keeps its moments by group and name, so map over state.moments instead"
            )
        visible = {
            name for name in shapes if not masked or masked.isdisjoint(("", *prefixes(name)))
        }
        if unknown := sorted(leaves.keys() ^ visible):
            raise ValueError(
                f"params differ from those that slab_adamw was built for, first at {unknown[0]!r}; "
                "pass the same tree to slab_adamw, init and update"
            )
        return leaves

    def init(params: Any) -> SlabAdamWState:
        leaves = checked(params)
        moments = {
            group: {name: upcast_moments(adam.init(leaves[name])) for name in names}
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
        if unknown := (gradients.keys() - weights.keys()) | (flags.keys() - shapes.keys()):
            name = min(unknown)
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
        base_lr, base_decay = _evaluate(lr, step), _evaluate(weight_decay, step)
        updates = {name: jnp.zeros_like(weight) for name, weight in weights.items()}
        moments = {name: dict(group) for name, group in state.moments.items()}
        for group in plan:
            learning_rate, decay = base_lr * group.lr_scale, base_decay if group.decays else 0.0
            if group.warmup:
                learning_rate *= jnp.minimum(step + 1, group.warmup) / group.warmup
            for name, thaw_step in zip(group.param_names, group.thaw_steps, strict=True):
                if name not in gradients:
                    continue
                old = upcast_moments(moments[group.name][name])
                stepped = _adamw_step(
                    adam, gradients[name], old, weights[name], learning_rate, decay
                )
                if thaw_step or name in flags:
                    is_updated = jnp.logical_and(step >= thaw_step, flags.get(name, True))
                    stepped = optax.tree.where(
                        is_updated, stepped, (jnp.zeros_like(stepped[0]), old)
                    )
                updates[name], moments[group.name][name] = stepped
        return with_leaves(params, updates), SlabAdamWState(
            optax.safe_increment(state.step), moments
        )

    transformation = SlabTransformation(init, update)
    transformation.plan = plan
    transformation.weight_decays = [_evaluate(weight_decay, 0) if g.decays else 0.0 for g in plan]
    return transformation


def _evaluate(setting: Any, step: Any) -> Any:
    return setting(step) if callable(setting) else setting


def _is_under_multi_steps() -> bool:
    """Inspects the call stack, since optax does not tell an inner transformation what wraps it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(isinstance(frame.f_locals.get("self"), optax.MultiSteps) for frame in frames)


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _adamw_step(
    adam: Any, grad: Array, moments: Any, weight: Array, learning_rate: Any, decay: Any
) -> tuple[Array, Any]:
    """Computes in the moments' dtype, and returns an update in the weight's."""
    dtype = moments.mu.dtype
    with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an integer count
        direction, stepped = adam.update(jnp.asarray(grad, dtype), moments)
    update = -jnp.asarray(learning_rate, dtype) * (
        direction + jnp.asarray(decay, dtype) * weight.astype(dtype)
    )
    return update.astype(weight.dtype), stepped
