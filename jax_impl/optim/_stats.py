"""A step's statistics: six sums for each tensor, added up by group and by slab on the device.

XLA's CPU backend cannot write and reduce in one kernel, so this reads every array a second time, and
copies donated parameters. Reordering, batching the tensors and optimization barriers do not avoid that.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jax_impl._dtypes import wide_dtype
from jax_impl.optim._groups import group_parameters, named_leaves
from jax_impl.optim._stacks import find_stacks
from twinspec.optim import AUTO_RULES, Group, GroupRules, StepStats, plan_groups, stats_rows

_BLOCK = 128  # elements added up at a time; the fastest of 8 to 128 on a CPU
_LONGEST_AXIS = 1 << 10  # an axis is summed sequentially, so a longer one would lose precision

jax.tree_util.register_dataclass(StepStats, data_fields=["table"], meta_fields=["plan"])


def step_stats(
    params: Any,
    grads: Any,
    updates: Any,
    rules: GroupRules = AUTO_RULES,
    *,
    plan: Sequence[Group] | None = None,
    step: Int[ArrayLike, ""] | None = None,
    stacked: str | Sequence[str] | Mapping[str, int] = (),
) -> StepStats:
    """Computes the statistics of applying `updates` to `params`, for any optimizer.

    Call it inside the jitted training step. `GroupStats` defines the metrics.

    Args:
        params: The parameters before the update.
        grads: Their gradients. A leaf of None counts as 0.
        updates: The updates, as `optax.apply_updates` takes them.
        rules: The rules that assign each parameter a slab and a role.
        plan: The `plan` of a `slab_adamw`, to use its groups in place of those of `rules`.
        step: With `plan`, the state's `step` before the update. The gradient of a parameter that is
            still frozen then counts as 0, since the step did not use it.
        stacked: The dotted prefix of layers that `scan` has stacked into one array, a list of such
            prefixes, or a mapping from each to its layer axis if that is not 0. Every layer is then a
            slab, and the groups are those of `rules`.

    Returns:
        The statistics of each group, slab and role, as a pytree.

    Examples:
        Two stacked layers take an SGD step, and the second has twice the gradient.

        >>> import jax, jax.numpy as jnp
        >>> from jax_impl.optim import step_stats
        >>> params = {"layers": {"attn": jnp.ones((2, 4))}}
        >>> grads = {"layers": {"attn": jnp.array([[1.0] * 4, [2.0] * 4])}}
        >>> updates = jax.tree.map(lambda grad: -0.25 * grad, grads)
        >>> stats = jax.jit(step_stats, static_argnames="stacked")(params, grads, updates, stacked="layers")
        >>> {name: float(group.update_ratio_l2) for name, group in stats.groups.items()}
        {'slab0/attn': 0.25, 'slab1/attn': 0.5}
    """
    groups = group_parameters(params, rules) if plan is None else tuple(plan)
    params, grads, updates = map(named_leaves, (params, grads, updates))
    stacks = find_stacks(params, stacked)
    sums: dict[str, Array] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for group in groups:
        for name, thaw_step in zip(group.param_names, group.thaw_steps, strict=True):
            arrays, stack = (params[name], grads.get(name), updates.get(name)), stacks.get(name)
            found = jax.vmap(_sums, stack.axis)(*arrays) if stack else _sums(*arrays)
            if step is not None and thaw_step:
                found = found.at[..., 0].set(jnp.where(jnp.less(step, thaw_step), 0, found[..., 0]))
            sums |= dict(zip(stack.names, found, strict=True)) if stack else {name: found}
            shapes |= dict.fromkeys(stack.names, stack.shape) if stack else {name: arrays[0].shape}
    groups = plan_groups(shapes, rules) if stacks else groups
    owners = {name: index for index, group in enumerate(groups) for name in group.param_names}
    by_group = jax.ops.segment_sum(
        jnp.stack([sums[name] for name in owners]), np.array(list(owners.values())), len(groups)
    )
    rows = stats_rows(groups)
    pairs = [(index, member) for index, row in enumerate(rows) for member in row.members]
    row_of, member = np.array(pairs).T
    totals = jax.ops.segment_sum(by_group[member], row_of, len(rows)).T
    grad, old, change, new = jnp.sqrt(totals[:4])
    change_l1, new_l1 = totals[4:]
    table = jnp.stack([grad, new, _ratio(change_l1, new_l1), _ratio(change, old)], axis=1)
    return StepStats(table, groups)


def _sums(param: Array, grad: Array | None, update: Array | None) -> Float[Array, "6"]:
    """Squared L2 norms of the gradient, old weights, change and new weights; L1 of the last two."""
    dtype = wide_dtype(param)
    info = jnp.finfo(param.dtype)
    old = jnp.asarray(param, dtype)
    new = old
    if update is not None:
        sum_dtype = wide_dtype(param, update)
        new = (
            (old.astype(sum_dtype) + jnp.asarray(update, sum_dtype))
            .astype(param.dtype)
            .astype(dtype)
        )
    # XLA may elide a downcast followed by an upcast, and with it the rounding that is to be measured.
    new = jax.lax.reduce_precision(new, info.nexp, info.nmant) if dtype != param.dtype else new
    gradient = jnp.zeros_like(old) if grad is None else jnp.asarray(grad, dtype)
    squares = [array * array for array in (gradient, old, new - old, new)]
    return _totals((*squares, jnp.abs(new - old), jnp.abs(new)))


def _totals(terms: tuple[Array, ...]) -> Float[Array, "terms"]:
    """Reducing all terms together fuses into one pass, where separate sums would each store theirs."""
    zeros = (np.zeros((), terms[0].dtype),) * len(terms)
    *rows, columns = terms[0].shape or (1,)
    if columns % _BLOCK == 0:
        terms = tuple(term.reshape(*rows, columns // _BLOCK, _BLOCK) for term in terms)
    while terms[0].ndim and terms[0].shape[-1] <= _LONGEST_AXIS:
        terms = jax.lax.reduce(terms, zeros, partial(jax.tree.map, jnp.add), (terms[0].ndim - 1,))
    return jnp.stack([term.sum() for term in terms])


def _ratio(
    numerator: Float[Array, "rows"], denominator: Float[Array, "rows"]
) -> Float[Array, "rows"]:
    return jnp.where((numerator == 0) & (denominator == 0), 0, numerator / denominator)
